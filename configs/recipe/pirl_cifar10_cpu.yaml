# @package _global_
# CIFAR-10 in class folders: give data.path and data.val_path. Measured in docs/methods.md.
defaults:
  - override /data: folder
  - override /loss: pirl

data:
  size: 32
train:
  batch_size: 128
  epochs: 3
loss:
  tile_fraction: 1.0
views:
  stages: [16]
