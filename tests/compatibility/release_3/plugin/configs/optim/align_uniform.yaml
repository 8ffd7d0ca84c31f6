defaults:
  - simclr
