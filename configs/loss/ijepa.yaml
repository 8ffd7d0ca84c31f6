# @package _global_
# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
defaults:
  - override /model: vit_mini

model:
  # In a short run, fixed positions make up most of the targets.
  sincos: ${by_size:false,true}
  pooling: mean
loss:
  name: ijepa
  target_blocks: ${by_size:1,4}
  target_scale: ${by_size:0.38,0.175}
  target_aspect: [0.75, 1.5]
  context_scale: ${by_size:0.5,0.27}
  predictor_width: ${by_size:64,384}
  predictor_heads: ${by_size:2,12}
  predictor_depth: ${by_size:1,6}
  # In a short run, a quicker teacher lets the targets lose their content.
  momentum: ${by_size:0.998,0.996}
  final_momentum: ${by_size:0.995,1.0}
