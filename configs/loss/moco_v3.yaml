# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: moco_v3
hidden_dim: ${by_size:512,4096}
output_dim: ${by_size:128,256}
layers: ${by_size:2,${by_backbone:vit,3,2}}
batch_norm: true
momentum: ${by_size:0.9,0.99}
final_momentum: 1.0
temperature: ${by_size:0.2,${by_backbone:vit,0.2,1.0}}
