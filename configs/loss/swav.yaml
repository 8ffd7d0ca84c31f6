# by_size gives its first value up to data.size=64, and above that its second, the paper's for ImageNet.
name: swav
hidden_dim: ${by_size:512,2048}
output_dim: 128
batch_norm: true
prototypes: ${by_size:100,3000}
temperature: 0.1
epsilon: 0.05
sinkhorn_iterations: 3
# A large batch needs no queue.
queue_length: ${by_size:0,${by_batch:2048,3840,0}}
queue_start_epochs: 15
freeze_epochs: ${by_size:0.25,1}
