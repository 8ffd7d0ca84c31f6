defaults:
  - /schema/slurm_defaults@_here_
