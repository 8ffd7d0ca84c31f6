defaults:
  - /schema/resnet18@_here_
