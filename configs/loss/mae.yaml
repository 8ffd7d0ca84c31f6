# @package _global_
# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
defaults:
  - override /model: vit_mini

model:
  sincos: true
loss:
  name: mae
  mask_ratio: 0.75
  decoder_heads: ${by_size:2,16}
  decoder_depth: ${by_size:1,8}
  normalize_pixels: true
