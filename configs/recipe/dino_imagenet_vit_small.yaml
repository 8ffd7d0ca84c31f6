# @package _global_
# Source: facebookresearch/dino: README.md ("Vanilla DINO training") and main_dino.py.
# Published, and not reproduced here: 74.0% top-1 linear and 69.3% kNN.
# A test holds its steps to those of the authors' code: see docs/recipes.md.
defaults:
  - override /data: folder
  - override /model: vit_small
  - override /loss: dino

data:
  size: 224
model:
  patch_size: 16
  drop_path: 0.1
  init: dino
  position_antialias: false
  position_offset: 0.1
train:
  batch_size: 512
  epochs: 100
loss:
  hidden_dim: 2048
  output_dim: 256
  batch_norm: false
  output_norm: false
  prototypes: 65536
  momentum: 0.996
  final_momentum: 1.0
  temperature: 0.1
  teacher_temperature: 0.04
  final_teacher_temperature: 0.04
  freeze_epochs: 1
  center_momentum: 0.9
  prototype_length: 0.577  # The root of 1/3, as torch's linear layer starts.
views:
  global_scale: [0.4, 1.0]
  local_count: 8
  local_size: 96
  local_scale: [0.05, 0.4]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  blur_p: [1.0, 0.1, 0.5]
  solarize_p: [0.0, 0.2, 0.0]
  interpolation: bicubic
optim:
  name: adamw
  base_lr: 5.0e-4
  lr_scaling: linear
  weight_decay: 0.04
  warmup_fraction: 0.1
  final_weight_decay: 0.4
  final_lr_fraction: 0.001
  clip_norm: 3.0
  clip_scope: tensor
  decayed: tokens
  warmup_start: 0.0
