defaults:
  - /vit_small_defaults@_here_
