defaults:
  - swav
