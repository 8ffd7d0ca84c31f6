# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: dino
hidden_dim: ${by_size:512,2048}
output_dim: ${by_size:128,256}
batch_norm: ${by_size:true,false}
prototypes: ${by_size:1024,65536}
output_norm: ${by_size:true,false}
momentum: ${by_size:0.9,0.996}
final_momentum: 1.0
temperature: 0.1
teacher_temperature: 0.04
final_teacher_temperature: ${by_size:0.04,0.07}
temperature_warmup_epochs: 30
freeze_epochs: ${by_size:0.25,1}
center_momentum: 0.9
