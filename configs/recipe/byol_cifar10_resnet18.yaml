# @package _global_
# Source: vturrisi/solo-learn: scripts/pretrain/cifar/byol.yaml and README.md.
# Published, and not reproduced here: 92.58% top-1. The table does not say whether the linear probe is the online or the
#   offline one.
# Departures: the common ones in docs/recipes.md.
defaults:
  - override /data: folder
  - override /model: resnet18
  - override /loss: byol

data:
  size: 32
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
train:
  batch_size: 256
  epochs: 1000
loss:
  hidden_dim: 4096
  output_dim: 256
  batch_norm: true
  momentum: 0.99
  final_momentum: 1.0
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
  base_lr: 1.0
  lr_scaling: linear
  weight_decay: 1.0e-5
  warmup_fraction: 0.01
  trust: 0.02
  trust_clip: true
  warmup_start: 0.0
