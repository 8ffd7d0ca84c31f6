name: lars
base_lr: 0.3
lr_scaling: linear
weight_decay: 1.0e-6
