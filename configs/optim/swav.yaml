# Short runs on small images learn faster with AdamW than with the paper's optimizer.
name: ${by_size:adamw,lars}
# The authors have 0.6 for a batch of 256, and 4.8 after 10 epochs of warm-up for one of 4,096.
base_lr: ${by_size:0.005,${by_batch:512,0.6,0.3}}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: ${by_size:0.05,1e-6}
warmup_fraction: ${by_size:0.1,${by_batch:512,0.0,0.1}}
final_lr_fraction: 0.001
