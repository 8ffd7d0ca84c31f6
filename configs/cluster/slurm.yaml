defaults:
  - /slurm_defaults@_here_
