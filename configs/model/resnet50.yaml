defaults:
  - /schema/resnet50@_here_
