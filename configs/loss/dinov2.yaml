# @package _global_
# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
defaults:
  - override /model: vit_mini

model:
  registers: 4
  layer_scale: ${by_size:1.0,1e-5}
  drop_path: ${by_size:0.0,0.3}
loss:
  name: dinov2
  projector: true
  hidden_dim: ${by_size:256,2048}
  output_dim: ${by_size:64,256}
  batch_norm: false
  output_norm: false
  prototypes: ${by_size:512,65536}
  momentum: ${by_size:0.9,0.992}
  final_momentum: 1.0
  temperature: 0.1
  teacher_temperature: 0.04
  final_teacher_temperature: ${by_size:0.04,0.07}
  temperature_warmup_epochs: 30
  freeze_epochs: ${by_size:0.25,1}
  mask_ratio: [0.1, 0.5]
  patch_weight: 1.0
  koleo_weight: 0.1
  sinkhorn_iterations: 3
