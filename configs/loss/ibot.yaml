# @package _global_
# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
defaults:
  - override /model: vit_mini

model:
  drop_path: ${by_size:0.0,0.1}
loss:
  name: ibot
  projector: true
  hidden_dim: ${by_size:128,2048}
  output_dim: ${by_size:64,256}
  batch_norm: ${by_size:true,false}
  output_norm: ${by_size:true,false}
  prototypes: ${by_size:512,8192}
  momentum: ${by_size:0.9,0.996}
  final_momentum: ${by_size:0.97,1.0}
  temperature: 0.1
  teacher_temperature: 0.04
  final_teacher_temperature: ${by_size:0.04,0.07}
  temperature_warmup_epochs: 30
  freeze_epochs: ${by_size:1000,1}
  center_momentum: 0.9
  # In a short run, the running centres leave the features with few directions.
  sinkhorn_iterations: ${by_size:3,0}
  mask_p: 0.5
  mask_ratio: [0.1, 0.5]
  patch_weight: 1.0
