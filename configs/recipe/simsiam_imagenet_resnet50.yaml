# @package _global_
# Source: facebookresearch/simsiam: README.md and main_simsiam.py.
# Published, and not reproduced here: 68.1% top-1, linear (also the last row of the paper's table 1).
# A test holds its steps to those of the authors' code: see docs/recipes.md.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: simsiam

data:
  size: 224
model:
  zero_init_residual: true
train:
  batch_size: 512
  epochs: 100
loss:
  hidden_dim: 2048
  output_dim: 2048
  layers: 3
  predictor_dim: 512
  batch_norm: true
  batch_norm_per_view: true
views:
  global_scale: [0.2, 1.0]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  blur_p: [0.5]
  solarize_p: [0.0]
optim:
  name: sgd
  base_lr: 0.05
  lr_scaling: linear
  weight_decay: 1.0e-4
  warmup_fraction: 0.0
  constant_lr: [predictor]
  decayed: all
  lr_by_epoch: true
