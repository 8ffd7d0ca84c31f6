# @package _global_
# Source: facebookresearch/swav at 06b1b7c: scripts/deepclusterv2_800ep_pretrain.sh, main_deepclusterv2.py and README.md.
# Published, and not reproduced here: 75.2% top-1, linear.
# Departures, besides the common ones in docs/recipes.md: all three k-means cluster the first view's embeddings, where
#   the authors keep a second bank, of the second view, for one of them. Their BatchNorm sees the 512 images of 8 GPUs.
#   Their code has 0.228 for the 0.229 in ImageNet's data.std.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: deepcluster_v2

data:
  size: 224
train:
  batch_size: 4096
  epochs: 800
loss:
  hidden_dim: 2048
  output_dim: 128
  batch_norm: true
  prototypes: 3000
  clusterings: 3
  kmeans_iterations: 10
  temperature: 0.1
views:
  global_scale: [0.14, 1.0]
  local_count: 6
  local_size: 96
  local_scale: [0.05, 0.14]
  brightness: 0.8
  contrast: 0.8
  saturation: 0.8
  hue: 0.2
  blur_p: [0.5]
  solarize_p: [0.0]
optim:
  name: larc
  base_lr: 0.3
  lr_scaling: linear
  weight_decay: 1.0e-6
  warmup_fraction: 0.0125
  final_lr_fraction: 0.001
  decayed: all
  warmup_start: 0.0625  # A rate of 0.3.
