# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: lejepa
hidden_dim: ${by_size:512,2048}
output_dim: ${by_size:64,512}
batch_norm: true
sigreg_weight: 0.05
directions: ${by_size:128,1024}
