# @package _global_
# Source: Balestriero and LeCun 2025, table 1d, and rbalestr-lab/lejepa: scripts/launch_proj_ablation.md and README.md.
#   The training script is not published, so the head's hidden width and the warm-up are those of MINIMAL.md.
# Published, and not reproduced here: 75.29% top-1, linear.
# Departures, besides the common ones in docs/recipes.md: that run's arguments also ask for a weight-averaged teacher,
#   30% masked patches and a 512-wide embedding before the head. sslrun has none of the three.
defaults:
  - override /data: folder
  - override /model: vit_base
  - override /loss: lejepa

data:
  size: 238
model:
  width: 1024
  depth: 24
  patch_size: 14
  drop_path: 0.1
train:
  batch_size: 512
  epochs: 100
loss:
  hidden_dim: 2048
  output_dim: 64
  batch_norm: true
  sigreg_weight: 0.05
  directions: 1024
views:
  global_scale: [0.3, 1.0]
  local_count: 6
  local_size: 98
  local_scale: [0.05, 0.3]
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  blur_p: [0.5]
  solarize_p: [0.2]
optim:
  name: adamw
  base_lr: 5.0e-4
  lr_scaling: none
  weight_decay: 0.05
  warmup_fraction: 0.01
  final_lr_fraction: 0.001
