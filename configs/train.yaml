# `defaults` is every key with its default, from the dataclasses. Later entries win.
# `marks` is empty. With model.weights, sslrun/config/start.py finds through it which keys the later entries set.
defaults:
  - defaults
  - data: demo
  - model: convnet
  - loss: simclr
  - views: ${loss}
  - optim: ${loss}
  - distributed: ddp
  - marks
  - adapt: auto
  - recipe: null
  - _self_

hydra:
  help:
    template: |
      usage: sslrun train|submit [group=option ...] [key=value ...]

      == Groups ==
      $APP_CONFIG_GROUPS
      == Keys ==
      $CONFIG
      --cfg job --resolve prints the config without running it, --multirun sweeps over
      key=a,b and --config-dir adds your own groups. --hydra-help lists Hydra's other flags.
