defaults:
  - /vit_base_defaults@_here_
