# @package _global_
# Source: Chen and He 2021, appendix D. What it leaves open is as for ImageNet: the crops, the colours, the predictor's
#   width and constant rate, and the initialisation.
# Published, and not reproduced here: 91.8% top-1, linear (figure D.1).
# Departures: the common ones in docs/recipes.md.
defaults:
  - override /data: folder
  - override /model: resnet18
  - override /loss: simsiam

data:
  size: 32
model:
  zero_init_residual: true
train:
  batch_size: 512
  epochs: 800
loss:
  hidden_dim: 2048
  output_dim: 2048
  layers: 2
  predictor_dim: 512
  batch_norm: true
  batch_norm_per_view: true
views:
  global_scale: [0.2, 1.0]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  blur_p: [0.0]
  solarize_p: [0.0]
optim:
  name: sgd
  base_lr: 0.03
  lr_scaling: linear
  weight_decay: 5.0e-4
  warmup_fraction: 0.0
  constant_lr: [predictor]
  decayed: all
  lr_by_epoch: true
