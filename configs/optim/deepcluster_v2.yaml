# Short runs on small images learn faster with AdamW than with the paper's optimizer.
name: ${by_size:adamw,lars}
base_lr: ${by_size:0.005,0.3}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: ${by_size:0.05,1e-6}
warmup_fraction: ${by_size:0.1,0.0125}
final_lr_fraction: 0.001
