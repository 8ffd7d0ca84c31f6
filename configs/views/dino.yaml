defaults:
  - byol
  - _self_

global_scale: ${by_size:[0.4,1.0],${by_backbone:resnet,[0.14,1.0],[0.4,1.0]}}
local_count: ${by_size:2,8}
local_scale: ${by_size:[0.15,0.4],${by_backbone:resnet,[0.05,0.14],[0.05,0.4]}}
blur_p: ${by_size:[0.0],[1.0,0.1,0.5]}
solarize_p: [0.0, 0.2, 0.0]
