# @package _global_
# Source: facebookresearch/vissl: configs/config/pretrain/pirl/pirl_jigsaw_4node_resnet50.yaml and MODEL_ZOO.md.
# Published, and not reproduced here: 64.29% top-1, linear.
# Departures, besides the common ones in docs/recipes.md: a puzzle's tiles share their colours and their flip, where
#   VISSL draws them for each, and its further photometric changes are missing. A batch shares its negatives, and Z is
#   computed where VISSL estimates it from the first batch.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: pirl

data:
  size: 224
train:
  batch_size: 1024
  epochs: 800
loss:
  output_dim: 128
  batch_norm: false
  temperature: 0.07
  negatives: 32000
  bank_momentum: 0.5
  nce: true
  encoded_start: false
  grid: 3
  tile_fraction: 0.75  # Tiles of 64 pixels in cells of 85.
  puzzle_weight: 0.5
views:
  global_scale: [0.08, 1.0]
  local_size: 255
  local_scale: [0.6, 1.0]
  jitter_p: 1.0
  hue: 0.2
optim:
  name: sgd
  base_lr: 0.03
  lr_scaling: linear
  weight_decay: 1.0e-4
  warmup_fraction: 0.0
  final_lr_fraction: 0.001
  lr_by_epoch: true
