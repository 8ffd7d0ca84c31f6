name: sgd
base_lr: 0.06
lr_scaling: linear
weight_decay: 1.0e-4
