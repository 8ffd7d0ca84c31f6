# @package _global_
# Source: facebookresearch/vissl: configs/config/pretrain/rotnet/rotnet_8gpu_resnet.yaml and MODEL_ZOO.md. The paper's
#   own network is an AlexNet.
# Published, and not reproduced here: 48.2% top-1, linear. That benchmark probes every stage of the network, and the
#   table does not name the stage.
# Departures, besides the common ones in docs/recipes.md: each image is shown in all four turns, as in the paper, where
#   VISSL draws one. VISSL also decays the classifier's bias.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: rotnet

data:
  size: 224
train:
  batch_size: 256
  epochs: 105
loss:
  layers: 1
  hidden_dim: 4096  # Unused with one layer.
views:
  global_scale: [0.08, 1.0]
optim:
  name: sgd
  base_lr: 0.1
  lr_scaling: linear
  weight_decay: 1.0e-4
  warmup_fraction: 0.0
  lr_drops: [0.2857143, 0.5714286, 0.8571429, 0.952381]  # At epochs 30, 60, 90 and 100.
  lr_by_epoch: true
