defaults:
  - /resnet50_defaults@_here_
