# @package _global_
# CIFAR-10 in class folders: give data.path and data.val_path. Measured in docs/distilling.md.
defaults:
  - override /data: folder
  - override /loss: distill

data:
  size: 32
teacher:
  weights: hf://facebook/dinov2-small
  size: 84
  cache_views: 1
train:
  epochs: 15
