defaults:
  - /resnet18_defaults@_here_
