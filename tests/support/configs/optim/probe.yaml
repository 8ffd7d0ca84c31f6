name: adamw
lr: 0.01
clip_norm: 0.5
