# @package _global_
# Source: google-deepmind/deepmind-research: byol/configs/byol.py, byol/utils/augmentations.py and byol/README.md.
# Published, and not reproduced here: 74.0% to 74.5% top-1, linear.
# Departures, besides the common ones in docs/recipes.md: the authors' brightness jitter adds where this one multiplies.
#   Residual branches do not start at zero, as in the paper's runs and unlike the released code.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: byol

data:
  size: 224
train:
  batch_size: 4096
  epochs: 1000
loss:
  hidden_dim: 4096
  output_dim: 256
  batch_norm: true
  momentum: 0.996
  final_momentum: 1.0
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
  weight_decay: 1.5e-6
  warmup_fraction: 0.01
  warmup_start: 0.0
  warmup_reaches_peak: false
