# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: rotnet
hidden_dim: ${by_size:512,4096}
layers: 3
batch_norm: true
