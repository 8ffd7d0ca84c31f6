# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: jigsaw
grid: ${by_size:2,3}
tile_fraction: 0.75
permutations: ${by_size:24,2000}
hidden_dim: ${by_size:256,1000}
layers: ${by_size:2,1}
batch_norm: true
