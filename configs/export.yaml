defaults:
  - network
  - _self_

out: null
format: null
seed: 0

hydra:
  help:
    template: |
      usage: sslrun export run.dir=DIR out=FILE [format=torchvision|timm|onnx] [run.checkpoint=best]
             sslrun export run.dir=DIR format=transformers out=FOLDER
             sslrun export model.weights=FILE|hf://OWNER/NAME out=FILE [data.size=PIXELS]

      Writes the backbone as .safetensors, .pt or .onnx, with its preprocessing in FILE.json and
      the code that loads it without sslrun in FILE.py. For transformers, it writes a folder
      that AutoModel and AutoImageProcessor load.

      == Keys ==
      $CONFIG
