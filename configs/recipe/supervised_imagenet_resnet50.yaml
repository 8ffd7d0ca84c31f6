# @package _global_
# Source: facebookresearch/vissl: configs/config/pretrain/supervised/supervised_8gpu_resnet.yaml and MODEL_ZOO.md.
# Published, and not reproduced here: 75.45% top-1, in VISSL's linear benchmark.
# Departures, besides the common ones in docs/recipes.md: VISSL also decays the classifier's bias.
defaults:
  - override /data: folder
  - override /model: resnet50
  - override /loss: supervised

data:
  size: 224
train:
  batch_size: 256
  epochs: 105
loss:
  label_smoothing: 0.0
views:
  global_scale: [0.08, 1.0]
  jitter_p: 1.0
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.4
optim:
  name: sgd
  base_lr: 0.1
  lr_scaling: linear
  weight_decay: 1.0e-4
  warmup_fraction: 0.0
  lr_drops: [0.2857143, 0.5714286, 0.8571429, 0.952381]  # At epochs 30, 60, 90 and 100.
  lr_by_epoch: true
  nesterov: true
