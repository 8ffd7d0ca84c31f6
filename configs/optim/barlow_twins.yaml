# Short runs on small images learn faster with AdamW than with the paper's optimizer.
name: ${by_size:adamw,lars}
base_lr: ${by_size:0.005,0.2}
lr_scaling: ${by_size:sqrt,linear}
weight_decay: ${by_size:0.05,1.5e-6}
final_lr_fraction: 0.001
bias_lr_factor: ${by_size:1.0,0.024}
# The loss is a large sum that ignores shifts. With a smaller value, AdamW turns a bias's rounding noise into steps.
eps: 1.0e-4
