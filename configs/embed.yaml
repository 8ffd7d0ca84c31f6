# Without `data`, the images are those of the run in run.dir, or else the demo's.
defaults:
  - encoding_defaults
  - eval_embed_defaults
  - data: null
  - distributed: ddp
  - network
  - _self_

hydra:
  help:
    template: |
      usage: sslrun embed run.dir=DIR [out=FILE.npz] [key=value ...]
             sslrun embed model=NAME model.weights=FILE data=folder data.path=IMAGES out=FILE.npz

      Writes one row of `features` for each readable image, with its `paths` and `labels`.
      With eval.features=patches, a row is the image's feature map.

      == Keys ==
      $CONFIG
