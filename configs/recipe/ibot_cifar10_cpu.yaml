# @package _global_
# CIFAR-10 in class folders: give data.path and data.val_path. Measured in docs/methods.md.
defaults:
  - override /data: folder
  - override /loss: ibot

data:
  size: 32
train:
  batch_size: 128
  epochs: 6
model:
  patch_size: 8
  width: 64
  depth: 3
loss:
  prototypes: 256
views:
  stages: [16, 16, 16, 24]
  local_count: 0
  solarize_p: [0.0]
