# @package _global_
# Source: Chen et al. 2020, section 2.3, and google-research/simclr at 85e8552.
# Published, and not reproduced here: 64.6% top-1, linear (table B.1).
# Departures, besides the common ones in docs/recipes.md: the authors' head ends in BatchNorm, and their brightness
#   jitter adds where this one multiplies.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: simclr

data:
  size: 224
  mean: [0.0, 0.0, 0.0]
  std: [1.0, 1.0, 1.0]
model:
  zero_init_residual: true
train:
  batch_size: 4096
  epochs: 100
loss:
  temperature: 0.1
  hidden_dim: 2048
  output_dim: 128
  batch_norm: true
views:
  global_scale: [0.08, 1.0]
  brightness: 0.8
  contrast: 0.8
  saturation: 0.8
  hue: 0.2
  blur_p: [0.5]
  solarize_p: [0.0]
  interpolation: bicubic
optim:
  name: lars
  base_lr: 0.3
  lr_scaling: linear
  weight_decay: 5.0e-7  # The authors' 1e-6, for a loss that is twice this one.
  warmup_fraction: 0.1
  bias_lr_factor: 2.0  # For the same reason. LARS makes the other rates independent of the loss scale.
  warmup_start: 0.0
  warmup_reaches_peak: false
