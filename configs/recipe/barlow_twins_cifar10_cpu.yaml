# @package _global_
# CIFAR-10 in class folders: give data.path and data.val_path. Measured in docs/methods.md.
defaults:
  - override /data: folder
  - override /loss: barlow_twins

data:
  size: 32
train:
  batch_size: 128
  epochs: 4
loss:
  output_dim: 256
  redundancy_weight: 0.06
views:
  stages: [16, 16, 16, 16, 16, 16, 24]
  solarize_p: [0.0]
