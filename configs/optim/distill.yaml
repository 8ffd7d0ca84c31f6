name: adamw
base_lr: ${by_size:0.014,0.002}
lr_scaling: sqrt
weight_decay: 0.05
