defaults:
  - supervised
