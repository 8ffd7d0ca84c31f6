# @package _global_
# SimCLR on CIFAR-10 in class folders: give data.path and data.val_path. Measured in docs/performance.md.
defaults:
  - override /data: folder
  - override /model: convnet
  - override /loss: simclr

data:
  size: 32
train:
  batch_size: 256
  epochs: 10
loss:
  temperature: 0.2
views:
  solarize_p: [0.0]
