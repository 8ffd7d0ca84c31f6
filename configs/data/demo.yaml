# @package _global_
# 10,000 + 2,000 Fashion-MNIST images, and a schedule that two cores finish in about two minutes.
data:
  name: demo
  size: 28
train:
  epochs: 7
  batch_size: 128
