defaults:
  - dino
  - _self_

global_scale: [0.32, 1.0]
local_scale: ${by_size:[0.15,0.4],[0.05,0.32]}
