# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: dino
projector: true
hidden_dim: ${by_size:512,2048}
output_dim: 256
batch_norm: ${by_size:true,false}
prototypes: ${by_size:2048,65536}
output_norm: ${by_size:true,false}
momentum: ${by_size:0.98,0.996}
final_momentum: ${by_size:0.99,1.0}
temperature: ${by_size:0.05,0.1}
teacher_temperature: ${by_size:0.02,0.04}
final_teacher_temperature: ${by_size:0.02,0.07}
temperature_warmup_epochs: 30
# In a short run on small images, prototypes that learn collapse to a few directions.
freeze_epochs: ${by_size:1000,1}
center_momentum: 0.9
sinkhorn_iterations: 0
