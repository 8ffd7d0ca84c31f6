# @package _global_
# Source: facebookresearch/vicreg: README.md, main_vicreg.py and augmentations.py.
# Published, and not reproduced here: 73.2% top-1, linear.
# A test holds its steps to those of the authors' code: see docs/recipes.md.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: vicreg

data:
  size: 224
model:
  zero_init_residual: true
train:
  batch_size: 2048
  epochs: 1000
loss:
  hidden_dim: 8192
  output_dim: 8192
  batch_norm: true
  invariance_weight: 25
  variance_weight: 12.5  # The authors' 25: their code averages the two views' terms, and sslrun adds them.
  covariance_weight: 1
  batch_norm_per_view: true
views:
  global_scale: [0.08, 1.0]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  blur_p: [1.0, 0.1]
  solarize_p: [0.0, 0.2]
  interpolation: bicubic
optim:
  name: lars
  base_lr: 0.2
  lr_scaling: linear
  weight_decay: 1.0e-6
  warmup_fraction: 0.01
  final_lr_fraction: 0.001
  warmup_start: 0.0
  warmup_reaches_peak: false
