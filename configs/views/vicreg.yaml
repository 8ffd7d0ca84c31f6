defaults:
  - byol
  - _self_

blur_p: ${by_size:[0.0],[0.5]}
solarize_p: [0.1]
