defaults:
  - byol
