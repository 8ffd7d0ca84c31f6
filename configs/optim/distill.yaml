# On small images, convolutions with BatchNorm gain from a rate at which a ViT learns far less.
name: adamw
base_lr: ${by_size:${by_model:0.014,0.003},0.002}
lr_scaling: sqrt
weight_decay: 0.05
