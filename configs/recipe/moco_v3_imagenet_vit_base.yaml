# @package _global_
# Source: facebookresearch/moco-v3: CONFIG.md (ViT-Base), main_moco.py and vits.py.
# Published, and not reproduced here: 76.7% top-1, linear.
# A test holds its steps to those of the authors' code: see docs/recipes.md.
defaults:
  - override /data: folder
  - override /model: vit_base
  - override /loss: moco_v3

data:
  size: 224
model:
  patch_size: 16
  sincos: true
  init: moco_v3
train:
  batch_size: 4096
  epochs: 300
loss:
  hidden_dim: 4096
  output_dim: 256
  layers: 3
  batch_norm: true
  momentum: 0.99
  final_momentum: 1.0
  temperature: 0.2
  batch_norm_per_view: true
  teacher_moves_first: true
views:
  global_scale: [0.08, 1.0]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  blur_p: [1.0, 0.1]
  solarize_p: [0.0, 0.2]
optim:
  name: adamw
  base_lr: 1.5e-4
  lr_scaling: linear
  weight_decay: 0.1
  warmup_fraction: 0.133333333333  # 40 epochs.
  patch_lr_factor: 0.0
  decayed: all
  warmup_start: 0.0
  warmup_reaches_peak: false
