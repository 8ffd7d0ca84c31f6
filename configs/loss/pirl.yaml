# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: pirl
output_dim: 128
batch_norm: ${by_size:true,false}
temperature: ${by_size:0.2,0.07}
negatives: ${by_size:1024,32000}
bank_momentum: 0.5
nce: ${by_size:false,true}
encoded_start: ${by_size:true,false}
grid: ${by_size:2,3}
tile_fraction: 0.75
puzzle_weight: 0.5
