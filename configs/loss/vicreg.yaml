# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: vicreg
hidden_dim: ${by_size:512,8192}
output_dim: ${by_size:512,8192}
batch_norm: true
invariance_weight: 25
variance_weight: 25
covariance_weight: 1
