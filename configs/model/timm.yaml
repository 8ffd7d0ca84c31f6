defaults:
  - /timm_defaults@_here_
  - _self_

arch: ???
