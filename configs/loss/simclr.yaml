# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: simclr
temperature: 0.1
hidden_dim: ${by_size:512,2048}
output_dim: 128
batch_norm: true
projector: true
