# @package _global_
# Source: facebookresearch/dinov2: README.md ("Fast setup"), configs/train/vitl16_short.yaml and
#   configs/ssl_default_config.yaml.
# Published, and not reproduced here: 82.9% top-1 linear and 81.6% kNN.
# A test holds its steps to those of the authors' code: see docs/recipes.md.
# Departures, besides the common ones in docs/recipes.md: the authors draw masks and dropped paths in fixed numbers for
#   each GPU's images. Here one global view of each image is masked, and each view drops its paths on its own.
defaults:
  - override /data: folder
  - override /model: vit_base
  - override /loss: dinov2

data:
  size: 224
model:
  width: 1024
  depth: 24
  patch_size: 16
  registers: 0
  layer_scale: 1.0e-5
  drop_path: 0.3
  drop_path_uniform: true
  position_antialias: false
  position_offset: 0.1
train:
  batch_size: 2048
  epochs: 200  # The authors count 100 epochs of 1250 steps, each of which is two passes over the images.
loss:
  hidden_dim: 2048
  output_dim: 256
  batch_norm: false
  prototypes: 65536
  momentum: 0.992
  final_momentum: 1.0
  temperature: 0.1
  teacher_temperature: 0.04
  final_teacher_temperature: 0.07
  temperature_warmup_epochs: 59.9984  # The last of the authors' 37,500 steps has the final temperature.
  freeze_epochs: 2
  mask_ratio: [0.1, 0.5]
  patch_weight: 1.0
  koleo_weight: 0.1
  sinkhorn_iterations: 0
  center_momentum: 0.9
  shared_head: true
  koleo_group_size: 64
  mask_token_in_backbone: true
  prototype_gain: true
  prototype_length: 0.577  # The root of 1/3, as torch's linear layer starts.
views:
  global_scale: [0.32, 1.0]
  local_count: 8
  local_size: 96
  local_scale: [0.05, 0.32]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  blur_p: [0.0, 0.9, 0.5]  # What the authors' code does: it blurs with one minus the chances it names.
  solarize_p: [0.0, 0.2, 0.0]
  interpolation: bicubic
optim:
  name: adamw
  base_lr: 0.002  # The authors' 0.004 is for a batch of 1024.
  lr_scaling: sqrt
  weight_decay: 0.04
  warmup_fraction: 0.1
  final_weight_decay: 0.4
  final_lr_fraction: 1.767766953e-4  # A rate of 1e-6.
  clip_norm: 3.0
  layer_decay: 0.9
  patch_lr_factor: 0.2
  clip_scope: module
  keep_frozen_gradients: true
  decayed: tokens
  warmup_start: 0.0
