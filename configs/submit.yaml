defaults:
  - train
  - cluster: slurm
  - _self_
