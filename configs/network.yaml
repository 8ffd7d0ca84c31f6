# The network of evaluate, embed and export: run.dir=DIR, or model=NAME model.weights=FILE.
# List this after the data group, whose size is meant for training.
defaults:
  - _self_
  - model: null

run:
  dir: null
  checkpoint: newest
model:
  name: null
  weights: null
# Null takes what the network was trained with.
data:
  size: null
  mean: null
  std: null
