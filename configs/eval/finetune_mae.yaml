# @package _global_
# eval=finetune with the settings of MAE's ViT-B/16 on ImageNet.
# Source: facebookresearch/mae: FINETUNE.md and main_finetune.py. docs/evaluation.md lists the departures.
defaults:
  - finetune
  - _self_

eval:
  pooling: mean
  drop_path: 0.1
  train_positions: true
train:
  batch_size: 1024
  epochs: 100
loss:
  label_smoothing: 0.1
  mixup_alpha: 0.8
  cutmix_alpha: 1.0
  head_std: 2.0e-5
views:
  interpolation: bicubic
  rand_augment: 9
  erase_p: 0.25
optim:
  name: adamw
  base_lr: 5.0e-4
  lr_scaling: linear
  warmup_fraction: 0.05
  warmup_start: 0.0
  warmup_reaches_peak: false
  final_lr_fraction: 5.0e-4
  weight_decay: 0.05
  layer_decay: 0.65
