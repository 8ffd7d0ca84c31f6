defaults:
  - /schema/vit_tiny@_here_
