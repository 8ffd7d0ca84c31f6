defaults:
  - /schema/vit_base@_here_
