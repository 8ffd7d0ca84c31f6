defaults:
  - /vit_tiny_defaults@_here_
