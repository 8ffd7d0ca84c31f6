name: adamw
base_lr: ${by_size:0.004,5e-4}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: ${by_size:0.05,0.04}
final_weight_decay: ${by_size:0.05,0.4}
final_lr_fraction: 0.001
clip_norm: 3.0
