name: adamw
base_lr: ${by_size:0.005,5e-4}
lr_scaling: ${by_size:sqrt,none}
weight_decay: 0.05
final_lr_fraction: 0.001
