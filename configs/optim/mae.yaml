name: adamw
base_lr: ${by_size:0.003,1.5e-4}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: 0.05
warmup_fraction: ${by_size:0.1,0.05}
betas: [0.9, 0.95]
