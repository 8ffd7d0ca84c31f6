# @package _global_
# Source: facebookresearch/barlowtwins: README.md and main.py. The paper has lambda 0.005 and a decay of 1.5e-6.
# Published, and not reproduced here: 73.5% top-1, linear.
# A test holds its steps to those of the authors' code: see docs/recipes.md.
# The authors' gradient is the true one divided by their number of GPUs, 16 in the README. Under LARS that changes only
#   the decay and the rate of norms and biases, which are converted here.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: barlow_twins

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
  redundancy_weight: 0.0051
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
  weight_decay: 1.6e-5  # The authors' 1e-6, times 16.
  warmup_fraction: 0.01
  final_lr_fraction: 0.001
  bias_lr_factor: 0.0015  # The authors' 0.024, divided by 16.
  warmup_start: 0.0
  warmup_reaches_peak: false
