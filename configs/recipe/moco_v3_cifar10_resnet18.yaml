# @package _global_
# Source: vturrisi/solo-learn: scripts/pretrain/cifar/mocov3.yaml and README.md.
# Published, and not reproduced here: 93.10% top-1. The table does not say whether the linear probe is the online or the
#   offline one.
defaults:
  - override /data: folder
  - override /model: resnet18
  - override /loss: moco_v3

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
  layers: 2
  batch_norm: true
  momentum: 0.99
  final_momentum: 1.0
  temperature: 0.2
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
  base_lr: 0.3
  lr_scaling: linear
  weight_decay: 1.0e-6
  warmup_fraction: 0.01
  trust: 0.02
  trust_clip: true
  patch_lr_factor: 1.0
  warmup_start: 0.0
