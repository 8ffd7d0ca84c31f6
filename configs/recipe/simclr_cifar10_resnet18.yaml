# @package _global_
# Source: google-research/simclr at 85e8552: README.md and run.py.
# Published, and not reproduced here: about 91% top-1, linear.
# Departures, besides the common ones in docs/recipes.md: the authors' head ends in BatchNorm, and their brightness
#   jitter adds where this one multiplies.
defaults:
  - override /data: folder
  - override /model: resnet18
  - override /loss: simclr

data:
  size: 32
  mean: [0.0, 0.0, 0.0]
  std: [1.0, 1.0, 1.0]
model:
  zero_init_residual: true
train:
  batch_size: 512
  epochs: 1000
loss:
  temperature: 0.5
  hidden_dim: 512
  output_dim: 128
  batch_norm: true
views:
  global_scale: [0.08, 1.0]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  blur_p: [0.0]
  solarize_p: [0.0]
  interpolation: bicubic
optim:
  name: lars
  base_lr: 1.0
  lr_scaling: linear
  weight_decay: 5.0e-7  # The authors' 1e-6, for a loss that is twice this one.
  warmup_fraction: 0.01
  bias_lr_factor: 2.0  # For the same reason. LARS makes the other rates independent of the loss scale.
  warmup_start: 0.0
  warmup_reaches_peak: false
