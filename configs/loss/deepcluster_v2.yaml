# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: deepcluster_v2
hidden_dim: ${by_size:512,2048}
output_dim: ${by_size:64,128}
batch_norm: true
prototypes: ${by_size:300,3000}
clusterings: 3
kmeans_iterations: 10
temperature: 0.1
