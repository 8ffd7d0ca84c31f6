# @package _global_
# Source: facebookresearch/swav: scripts/swav_800ep_pretrain.sh and README.md.
# Published, and not reproduced here: 75.3% top-1, linear.
# A test holds its steps to those of the authors' code: see docs/recipes.md.
# Departures, besides the common ones in docs/recipes.md: the authors' BatchNorm sees the 512 images of 8 GPUs, and this
#   one the global batch. Their code has 0.228 for the 0.229 in ImageNet's data.std.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: swav

data:
  size: 224
train:
  batch_size: 4096
  epochs: 800
loss:
  hidden_dim: 2048
  output_dim: 128
  batch_norm: true
  prototypes: 3000
  temperature: 0.1
  epsilon: 0.05
  sinkhorn_iterations: 3
  queue_length: 0
  freeze_epochs: 1.003  # The authors' 313 steps, of which an epoch has 312.
  normalize_after_step: true
views:
  global_scale: [0.14, 1.0]
  local_count: 6
  local_size: 96
  local_scale: [0.05, 0.14]
  brightness: 0.8
  contrast: 0.8
  saturation: 0.8
  hue: 0.2
  blur_p: [0.5]
  solarize_p: [0.0]
optim:
  name: larc
  base_lr: 0.3
  lr_scaling: linear
  weight_decay: 1.0e-6
  warmup_fraction: 0.0125
  final_lr_fraction: 0.001
  decayed: all
  warmup_start: 0.0625  # A rate of 0.3.
