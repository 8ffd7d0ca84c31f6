# @package _global_
# Source: facebookresearch/ijepa at 52c1ae9: configs/in1k_vith14_ep300.yaml and src/; Assran et al. 2023, table 1.
# Published, and not reproduced here: 79.3% top-1, linear.
# Departures, besides the common ones in docs/recipes.md: every mask has the mean length of the authors', who draw the
#   blocks' size for each step and cut a GPU's contexts to its shortest. They cut from below, and sslrun from a random
#   side. The ViT keeps a class token, which nothing reads, and deeper blocks do not start smaller.
defaults:
  - override /data: folder
  - override /model: vit_base
  - override /loss: ijepa

data:
  size: 224
model:
  width: 1280
  depth: 32
  heads: 16
  patch_size: 14
  sincos: true
  pooling: mean
train:
  batch_size: 2048
  epochs: 300
loss:
  target_blocks: 4
  target_scale: 0.175
  target_aspect: [0.75, 1.5]
  context_scale: 0.27
  predictor_width: 384
  predictor_heads: 16
  predictor_depth: 12
  momentum: 0.996
  final_momentum: 1.0
views:
  global_scale: [0.3, 1.0]
  flip_p: 0.0
optim:
  name: adamw
  base_lr: 1.25e-4
  lr_scaling: linear
  weight_decay: 0.04
  warmup_fraction: 0.13333333
  warmup_start: 0.2
  decayed: tokens
  betas: [0.9, 0.999]
  final_weight_decay: 0.4
  final_lr_fraction: 0.001
