# @package _global_
# CIFAR-10 in class folders: give data.path and data.val_path. Measured in docs/methods.md.
defaults:
  - override /data: folder
  - override /loss: byol

data:
  size: 32
train:
  batch_size: 128
  epochs: 6
loss:
  output_dim: 256
  momentum: 0.95
optim:
  name: sgd
  lr: 0.1
  weight_decay: 5.0e-4
  constant_lr: [predictor]
views:
  stages: [16, 16, 16, 16, 16, 16, 24]
  jitter_p: 0.5
  solarize_p: [0.0]
