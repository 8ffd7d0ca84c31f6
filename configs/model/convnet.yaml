defaults:
  - /schema/convnet@_here_
