name: adamw
base_lr: 1.0e-3
lr_scaling: sqrt
weight_decay: 0.05
