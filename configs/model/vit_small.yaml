defaults:
  - /schema/vit_small@_here_
