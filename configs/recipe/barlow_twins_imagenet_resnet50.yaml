# @package _global_
# Source: facebookresearch/barlowtwins: README.md and main.py. The paper has lambda 0.005 and a decay of 1.5e-6.
# Published, and not reproduced here: 73.5% top-1, linear.
# Departures, besides the common ones in docs/recipes.md: the authors' gradient is the true one divided by their number
#   of GPUs (16 in the README). Under LARS that changes only the norms' and biases' rate and the decay:
#   optim.bias_lr_factor=0.0015 optim.weight_decay=1.6e-5 would match it.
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
views:
  global_scale: [0.08, 1.0]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  blur_p: [1.0, 0.1]
  solarize_p: [0.0, 0.2]
optim:
  name: lars
  base_lr: 0.2
  lr_scaling: linear
  weight_decay: 1.0e-6
  warmup_fraction: 0.01
  final_lr_fraction: 0.001
  bias_lr_factor: 0.024
