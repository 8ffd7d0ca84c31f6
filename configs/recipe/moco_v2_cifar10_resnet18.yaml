# @package _global_
# Source: vturrisi/solo-learn: scripts/pretrain/cifar/mocov2plus.yaml and README.md.
# Published, and not reproduced here: 92.94% top-1. The table does not say whether the linear probe is the online or the
#   offline one.
# Departures, besides the common ones in docs/recipes.md: that score is for "MoCo V2+", in which both views serve as
#   queries, each with its own queue; here one does.
defaults:
  - override /data: folder
  - override /model: resnet18
  - override /loss: moco_v2

data:
  size: 32
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
train:
  batch_size: 256
  epochs: 1000
loss:
  hidden_dim: 2048
  output_dim: 256
  batch_norm: false
  output_norm: false
  averaged_statistics: false
  momentum: 0.99
  final_momentum: 0.999
  temperature: 0.2
  queue_length: 32768
views:
  global_scale: [0.08, 1.0]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  blur_p: [0.5]
  solarize_p: [0.0]
  interpolation: bicubic
optim:
  name: sgd
  base_lr: 0.3
  lr_scaling: linear
  weight_decay: 1.0e-4
  warmup_fraction: 0.01
  warmup_start: 0.0
  decayed: all
