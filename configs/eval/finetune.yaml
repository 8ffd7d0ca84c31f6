# @package _global_
defaults:
  - /eval_finetune_defaults
  - /crop_and_flip_defaults
  - /finetuning_defaults
  - /loss: supervised
  - /optim: finetune
  - _self_

train:
  epochs: 30
checkpoint:
  best: none
monitor:
  health: false
  projector: false
  neighbours: false
  probe: false
  alarm: none
