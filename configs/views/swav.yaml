defaults:
  - simclr
  - _self_

global_scale: ${by_size:[0.3,1.0],[0.14,1.0]}
local_count: ${by_size:2,6}
local_scale: ${by_size:[0.15,0.4],[0.05,0.14]}
solarize_p: [0.0]
