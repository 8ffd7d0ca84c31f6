# @package _global_
# Source: vturrisi/solo-learn: scripts/pretrain/cifar/dino.yaml and README.md.
# Published, and not reproduced here: 89.52% top-1. The table does not say whether the linear probe is the online or the
#   offline one.
# Departures, besides the common ones in docs/recipes.md: BatchNorm sees both views together, and there one at a time.
defaults:
  - override /data: folder
  - override /model: resnet18
  - override /loss: dino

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
  prototypes: 4096
  momentum: 0.9995
  final_momentum: 1.0
  temperature: 0.1
  teacher_temperature: 0.07
  final_teacher_temperature: 0.07
  freeze_epochs: 1
  center_momentum: 0.9
views:
  global_scale: [0.08, 1.0]
  local_count: 0
  local_scale: [0.05, 0.4]  # Unused.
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
  final_weight_decay: null
  final_lr_fraction: 0.0
  clip_norm: null
  warmup_start: 0.0
