# Without `data`, the images are those of the first run in compare.models, or else the demo's.
defaults:
  - encoding_defaults
  - compare_defaults
  - protocols_help
  - eval: knn
  - data: null
  - distributed: ddp
  - _self_

run:
  checkpoint: newest
# Null gives each model what it was trained with.
data:
  size: null
  mean: null
  std: null

hydra:
  help:
    template: |
      usage: sslrun compare 'compare.models=[A,B,...]' [eval=PROTOCOL] [out=FILE.json] [key=value ...]

      Scores runs, checkpoints, files and hf://OWNER/NAME models on the same images, and each run at its start.
      ${hydra.help.header} Give one with --help to see its keys.

      == Keys ==
      $CONFIG
