# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: barlow_twins
hidden_dim: ${by_size:512,8192}
output_dim: ${by_size:512,8192}
batch_norm: true
redundancy_weight: ${by_size:0.01,0.005}
