# @package _global_
# Source: facebookresearch/moco-v3: CONFIG.md (ResNet-50, 300 epochs) and main_moco.py.
# Published, and not reproduced here: 72.8% top-1, linear.
# A test holds its steps to those of the authors' code: see docs/recipes.md.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: moco_v3

data:
  size: 224
model:
  zero_init_residual: true
train:
  batch_size: 4096
  epochs: 300
loss:
  hidden_dim: 4096
  output_dim: 256
  layers: 2
  batch_norm: true
  momentum: 0.99
  final_momentum: 1.0
  temperature: 1.0
  batch_norm_per_view: true
  teacher_moves_first: true
views:
  global_scale: [0.2, 1.0]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  blur_p: [1.0, 0.1]
  solarize_p: [0.0, 0.2]
optim:
  name: lars
  base_lr: 0.3
  lr_scaling: linear
  weight_decay: 1.0e-6
  warmup_fraction: 0.033333333333  # 10 epochs.
  patch_lr_factor: 1.0
  warmup_start: 0.0
  warmup_reaches_peak: false
