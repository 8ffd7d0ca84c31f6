# The paper's LARS needs a long schedule; short runs on small images learn faster with AdamW.
name: ${by_size:adamw,lars}
base_lr: ${by_size:0.005,0.3}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: ${by_size:0.05,1e-6}
