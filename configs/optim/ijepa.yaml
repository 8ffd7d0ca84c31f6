name: adamw
base_lr: ${by_size:0.004,1.25e-4}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: ${by_size:0.0,0.04}
final_weight_decay: ${by_size:0.0,0.4}
warmup_fraction: ${by_size:0.1,0.133}
final_lr_fraction: 0.001
betas: ${by_size:[0.9,0.95],[0.9,0.999]}
