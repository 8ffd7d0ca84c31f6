# @package _global_
# CIFAR-10 in class folders: give data.path and data.val_path. Measured in docs/methods.md.
defaults:
  - override /data: folder
  - override /loss: dino

data:
  size: 32
train:
  batch_size: 128
  epochs: 8
loss:
  output_dim: 64
  prototypes: 1024
  momentum: 0.9
  final_momentum: 0.97
  temperature: 0.04
  teacher_temperature: 0.03
  final_teacher_temperature: 0.03
optim:
  name: sgd
  lr: 0.05
  weight_decay: 5.0e-4
  final_weight_decay: null
views:
  global_scale: [0.3, 1.0]
  stages: [16, 16, 16, 16, 16, 16, 24]
  local_count: 0
  jitter_p: 0.5
  solarize_p: [0.0]
