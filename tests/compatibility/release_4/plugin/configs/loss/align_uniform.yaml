name: mylab.AlignUniform
hidden_dim: 256
output_dim: 64
batch_norm: true
uniformity_weight: 1.0
