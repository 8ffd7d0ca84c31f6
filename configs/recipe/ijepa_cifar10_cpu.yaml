# @package _global_
# CIFAR-10 in class folders: give data.path and data.val_path. Measured in docs/methods.md.
defaults:
  - override /data: folder
  - override /loss: ijepa

data:
  size: 32
train:
  batch_size: 64
  epochs: 6
model:
  patch_size: 8
  width: 64
  depth: 3
