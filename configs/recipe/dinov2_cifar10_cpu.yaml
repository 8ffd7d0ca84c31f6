# @package _global_
# CIFAR-10 in class folders: give data.path and data.val_path. Measured in docs/methods.md.
defaults:
  - override /data: folder
  - override /loss: dinov2

data:
  size: 32
train:
  batch_size: 64
  epochs: 2
model:
  patch_size: 8
  depth: 3
views:
  local_count: 0
