defaults:
  - npid
  - _self_

final_lr_fraction: 0.001
