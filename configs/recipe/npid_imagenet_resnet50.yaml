# @package _global_
# Source: zhirongw/lemniscate.pytorch at f7cfe29: README.md and main.py.
# Published, and not reproduced here: 46.8% top-1, kNN.
# Departures, besides the common ones in docs/recipes.md: a batch shares its negatives, and Z is computed where the
#   authors estimate it from the first batch.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: npid

data:
  size: 224
train:
  batch_size: 256
  epochs: 200
loss:
  output_dim: 128
  batch_norm: false
  temperature: 0.07
  negatives: 4096
  bank_momentum: 0.5
  nce: true
  encoded_start: false
views:
  global_scale: [0.2, 1.0]
  jitter_p: 1.0
  hue: 0.4
optim:
  name: sgd
  base_lr: 0.03
  lr_scaling: linear
  weight_decay: 1.0e-4
  warmup_fraction: 0.0
  decayed: all
  lr_drops: [0.6, 0.8]  # At epochs 120 and 160.
  lr_by_epoch: true
