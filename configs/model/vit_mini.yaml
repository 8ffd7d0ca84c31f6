# A ViT that is small enough to pretrain on a CPU.
defaults:
  - vit_tiny
  - _self_

width: 128
depth: 4
