# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: moco_v2
hidden_dim: ${by_size:512,2048}
output_dim: 128
batch_norm: ${by_size:true,false}
output_norm: ${by_size:true,false}
# Averaged statistics lag too far behind a network that learns fast.
averaged_statistics: ${by_size:false,true}
momentum: ${by_size:0.95,0.999}
final_momentum: ${by_size:0.99,0.999}
temperature: 0.2
queue_length: ${by_size:512,65536}
