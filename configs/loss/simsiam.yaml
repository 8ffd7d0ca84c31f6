# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: simsiam
hidden_dim: ${by_size:512,2048}
output_dim: ${by_size:512,2048}
layers: ${by_size:2,3}
predictor_dim: ${by_size:128,512}
batch_norm: true
predictor: true
stop_gradient: true
