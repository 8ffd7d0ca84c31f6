# Short runs on small images learn faster with AdamW than with the paper's optimizer.
name: ${by_size:adamw,lars}
base_lr: ${by_size:0.005,0.3}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: ${by_size:0.05,1e-6}
# The paper freezes a ViT's patch projection.
patch_lr_factor: ${by_size:1.0,0.0}
