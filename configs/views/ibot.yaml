defaults:
  - dino
  - _self_

global_scale: ${by_size:[0.4,1.0],[0.25,1.0]}
local_count: ${by_size:2,10}
local_scale: ${by_size:[0.15,0.4],[0.05,0.25]}
