name: adamw
base_lr: ${by_size:0.002,1.25e-4}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: ${by_size:0.05,0.04}
final_weight_decay: ${by_size:0.05,0.4}
warmup_fraction: ${by_size:0.1,0.133}
final_lr_fraction: 0.001
