defaults:
  - moco_v2
