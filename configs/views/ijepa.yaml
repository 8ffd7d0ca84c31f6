# A crop alone.
defaults:
  - supervised
  - _self_

global_scale: [0.3, 1.0]
flip_p: 0.0
