defaults:
  - byol
  - _self_

global_scale: ${by_size:[0.3,1.0],${by_backbone:vit,[0.08,1.0],[0.2,1.0]}}
