# @package _global_
# Source: He et al. 2022, table 3, and facebookresearch/mae: PRETRAIN.md, FINETUNE.md and main_pretrain.py.
# Published, and not reproduced here: 83.6% top-1 after 100 epochs of fine-tuning, and 68.0% linear.
# A test holds its steps to those of the authors' code: see docs/recipes.md.
defaults:
  - override /data: folder
  - override /model: vit_base
  - override /loss: mae

data:
  size: 224
model:
  patch_size: 16
  sincos: true
  init: mae
train:
  batch_size: 4096
  epochs: 1600
loss:
  mask_ratio: 0.75
  decoder_heads: 16
  decoder_depth: 8
  normalize_pixels: true
views:
  global_scale: [0.2, 1.0]
  interpolation: bicubic
optim:
  name: adamw
  base_lr: 1.5e-4
  lr_scaling: linear
  weight_decay: 0.05
  warmup_fraction: 0.025
  betas: [0.9, 0.95]
  decayed: tokens
  warmup_start: 0.0
  warmup_reaches_peak: false
