defaults:
  - /torchvision_defaults@_here_
  - _self_

arch: ???
