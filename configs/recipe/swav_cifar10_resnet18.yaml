# @package _global_
# Source: vturrisi/solo-learn: scripts/pretrain/cifar/swav.yaml and README.md.
# Published, and not reproduced here: 89.17% top-1. The table does not say whether the linear probe is the online or the
#   offline one.
# Departures, besides the common ones in docs/recipes.md: BatchNorm sees both views together, and there one at a time.
defaults:
  - override /data: folder
  - override /model: resnet18
  - override /loss: swav

data:
  size: 32
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
train:
  batch_size: 256
  epochs: 1000
loss:
  hidden_dim: 2048
  output_dim: 128
  batch_norm: true
  prototypes: 3000
  temperature: 0.1
  epsilon: 0.05
  sinkhorn_iterations: 3
  queue_length: 3840
  queue_start_epochs: 50
  freeze_epochs: 2
views:
  global_scale: [0.08, 1.0]
  local_count: 0
  local_scale: [0.05, 0.14]  # Unused.
  brightness: 0.8
  contrast: 0.8
  saturation: 0.8
  hue: 0.2
  blur_p: [0.5]
  solarize_p: [0.0]
  interpolation: bicubic
optim:
  name: lars
  base_lr: 0.6
  lr_scaling: linear
  weight_decay: 1.0e-6
  warmup_fraction: 0.01
  trust: 0.02
  trust_clip: true
  final_lr_fraction: 0.0
  warmup_start: 0.0
