defaults:
  - network
  - _self_
