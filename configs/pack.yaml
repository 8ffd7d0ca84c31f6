defaults:
  - train
  - pack_defaults
  - _self_

out: null

hydra:
  help:
    template: |
      usage: sslrun pack data=KIND data.path=PATH [data.val_path=PATH] out=FOLDER [key=value ...]

      Writes the images as a few large tar files, which data=packed reads. It takes the data keys of train, and:

        pack.shorter_side=256   shrink larger images, as JPEG (default: keep every file as it is)
        pack.quality=90         their JPEG quality
        pack.shard_mb=1024      size of a tar file in MiB
