# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: byol
hidden_dim: ${by_size:512,4096}
output_dim: ${by_size:128,256}
batch_norm: true
momentum: ${by_size:0.9,0.996}
final_momentum: 1.0
