# @package _global_
# CIFAR-10 in class folders: give data.path and data.val_path. Measured in docs/methods.md.
defaults:
  - override /data: folder
  - override /loss: simsiam

data:
  size: 32
train:
  batch_size: 128
  epochs: 5
optim:
  name: sgd
  lr: 0.2
  weight_decay: 5.0e-4
views:
  stages: [16, 16, 16, 16, 16, 16, 24]
  jitter_p: 0.5
