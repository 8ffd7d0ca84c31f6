# @package _global_
# Source: vturrisi/solo-learn: scripts/pretrain/cifar/barlow.yaml and README.md.
# Published, and not reproduced here: 92.10% top-1. The table does not say whether the linear probe is the online or the
#   offline one.
# Departures: the common ones in docs/recipes.md.
defaults:
  - override /data: folder
  - override /model: resnet18
  - override /loss: barlow_twins

data:
  size: 32
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
train:
  batch_size: 256
  epochs: 1000
loss:
  hidden_dim: 2048
  output_dim: 2048
  batch_norm: true
  redundancy_weight: 0.0051
  batch_norm_per_view: true
views:
  global_scale: [0.08, 1.0]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  blur_p: [0.0]
  solarize_p: [0.0, 0.2]
  interpolation: bicubic
optim:
  name: lars
  base_lr: 0.03  # solo-learn's 0.3 and 1e-4 are for a tenth of this loss.
  lr_scaling: linear
  weight_decay: 1.0e-3
  warmup_fraction: 0.01
  trust: 0.02
  trust_clip: true
  final_lr_fraction: 0.0
  bias_lr_factor: 1.0
  warmup_start: 0.0
