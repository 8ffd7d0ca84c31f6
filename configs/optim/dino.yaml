# Above 64 pixels, the authors train a ViT with AdamW and a ResNet with SGD.
name: ${by_size:adamw,${by_backbone:resnet,sgd,adamw}}
base_lr: ${by_size:0.002,${by_backbone:resnet,${by_optimizer:sgd,0.03,5e-4},5e-4}}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: ${by_size:0.05,${by_backbone:resnet,${by_optimizer:sgd,1e-4,0.04},0.04}}
final_weight_decay: ${by_size:0.05,${by_backbone:resnet,${by_optimizer:sgd,1e-4,0.4},0.4}}
final_lr_fraction: 0.001
clip_norm: 3.0
# Under SGD, clipping the whole gradient would shorten the authors' steps.
clip_scope: ${by_size:whole,${by_backbone:resnet,${by_optimizer:sgd,tensor,whole},whole}}
