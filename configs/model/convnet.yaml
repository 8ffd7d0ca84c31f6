defaults:
  - /convnet_defaults@_here_
