defaults:
  - train
  - check_defaults
  - _self_

out: sslrun-views.png

hydra:
  help:
    template: |
      usage: sslrun check [the arguments of train] [check.images=all] [out=FILE.png]

      Reads the data, runs a few real steps, and estimates memory and time. It writes no run folder.

        check.images=1000   images of each split to decode, or all
        check.seconds=10    how long to time real steps
        out=FILE.png        the picture of the views (default: sslrun-views.png), or null
