# @package _global_
# Source: bytedance/ibot at da316d8: README.md (ViT-S/16 for 800 epochs), main_ibot.py and loader.py.
# Published, and not reproduced here: 77.9% top-1 linear and 75.2% kNN.
# Departures, besides the common ones in docs/recipes.md: a mask's last rectangle is cut to give the drawn share exactly.
defaults:
  - override /data: folder
  - override /model: vit_small
  - override /loss: ibot

data:
  size: 224
model:
  patch_size: 16
  drop_path: 0.1
  init: dino
  position_antialias: false
  position_offset: 0.1
train:
  batch_size: 1024
  epochs: 800
loss:
  hidden_dim: 2048
  output_dim: 256
  batch_norm: false
  output_norm: false
  prototypes: 8192
  prototype_gain: true
  prototype_length: 0.577  # The root of 1/3, as torch's linear layer starts.
  momentum: 0.996
  final_momentum: 1.0
  temperature: 0.1
  teacher_temperature: 0.04
  final_teacher_temperature: 0.07
  temperature_warmup_epochs: 30
  freeze_epochs: 1
  center_momentum: 0.9
  sinkhorn_iterations: 0
  mask_p: 0.5
  mask_ratio: [0.1, 0.5]
  patch_weight: 1.0
views:
  interpolation: bicubic
  global_scale: [0.25, 1.0]
  local_count: 10
  local_size: 96
  local_scale: [0.05, 0.25]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  blur_p: [1.0, 0.1, 0.5]
  solarize_p: [0.0, 0.2, 0.0]
optim:
  name: adamw
  base_lr: 5.0e-4
  lr_scaling: linear
  weight_decay: 0.04
  warmup_fraction: 0.0125
  final_weight_decay: 0.4
  final_lr_fraction: 5.0e-4  # A rate of 1e-6.
  clip_norm: 3.0
  clip_scope: tensor
  decayed: tokens
  warmup_start: 0.0
