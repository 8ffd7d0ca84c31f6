# Short runs on small images learn faster with AdamW than with the paper's optimizer.
name: ${by_size:adamw,sgd}
base_lr: ${by_size:0.005,0.1}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: ${by_size:0.05,1e-4}
warmup_fraction: ${by_size:0.1,0.05}
