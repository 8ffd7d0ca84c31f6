# @package _global_
# CIFAR-10 in class folders: give data.path and data.val_path. Measured in docs/methods.md.
defaults:
  - override /data: folder
  - override /loss: simclr

data:
  size: 32
train:
  batch_size: 256
  epochs: 11
loss:
  temperature: 0.2
views:
  stages: [16, 16, 16, 24]
  solarize_p: [0.0]
