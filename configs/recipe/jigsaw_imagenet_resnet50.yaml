# @package _global_
# Source: facebookresearch/vissl: configs/config/pretrain/jigsaw/jigsaw_8gpu_resnet.yaml and MODEL_ZOO.md. The paper's
#   own network is an AlexNet.
# Published, and not reproduced here: 46.73% top-1, linear. That benchmark probes every stage of the network.
# Departures, besides the common ones in docs/recipes.md: the permutations are sslrun's own. The crop is the largest
#   square in the middle, where VISSL shifts it at random. VISSL also decays the head's biases.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: jigsaw

data:
  size: 255
train:
  batch_size: 256
  epochs: 105
loss:
  grid: 3
  tile_fraction: 0.75  # Tiles of 64 pixels in cells of 85.
  permutations: 2000
  hidden_dim: 1000
  layers: 1
  batch_norm: true
views:
  global_scale: [1.0, 1.0]
  ratio: [1.0, 1.0]
  jitter_p: 0.0
  grayscale_p: 0.66
optim:
  name: sgd
  base_lr: 0.1
  lr_scaling: linear
  weight_decay: 1.0e-4
  warmup_fraction: 0.0476
  warmup_start: 0.25
  lr_drops: [0.2857143, 0.5714286, 0.8571429, 0.952381]  # At epochs 30, 60, 90 and 100.
  lr_by_epoch: true
