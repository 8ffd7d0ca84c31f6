# For `evaluate eval=finetune`: the earlier a layer, the less it moves from its pretrained weights.
name: adamw
base_lr: 2.0e-3
lr_scaling: sqrt
weight_decay: 0.05
layer_decay: 0.75
