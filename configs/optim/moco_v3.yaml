# Short runs on small images learn faster with AdamW than with the paper's LARS, which is for ResNets.
name: ${by_size:adamw,${by_backbone:vit,adamw,lars}}
base_lr: ${by_size:0.005,${by_backbone:vit,${by_optimizer:adamw,1.5e-4,0.3},0.3}}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: ${by_size:0.05,${by_backbone:vit,${by_optimizer:adamw,0.1,1e-6},1e-6}}
# The authors warm a ViT up for 40 of 300 epochs.
warmup_fraction: ${by_size:0.1,${by_backbone:vit,0.133333333333,0.1}}
# The paper freezes a ViT's patch projection.
patch_lr_factor: ${by_size:1.0,0.0}
