# @package _global_
# Source: facebookresearch/moco at a419ef2: README.md and main_moco.py.
# Published, and not reproduced here: 67.5% top-1, linear, the mean of five runs.
# Departures, besides the common ones in docs/recipes.md: no shuffling of BatchNorm among GPUs. The teacher normalises
#   with averaged statistics instead, and so the run has the 10 epochs of warm-up with which those were published.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: moco_v2

data:
  size: 224
train:
  batch_size: 256
  epochs: 200
loss:
  hidden_dim: 2048
  output_dim: 128
  batch_norm: false
  output_norm: false
  averaged_statistics: true
  momentum: 0.999
  final_momentum: 0.999
  temperature: 0.2
  queue_length: 65536
views:
  global_scale: [0.2, 1.0]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  blur_p: [0.5]
  solarize_p: [0.0]
optim:
  name: sgd
  base_lr: 0.03
  lr_scaling: linear
  weight_decay: 1.0e-4
  warmup_fraction: 0.05
  decayed: all
  lr_by_epoch: true
