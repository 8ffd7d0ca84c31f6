"""Self-supervised pretraining of image models. Importing this package does not import torch."""

import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sslrun._version import __version__ as __version__
from sslrun.errors import RunError as RunError
from sslrun.errors import UserError as UserError

if TYPE_CHECKING:
    import numpy as np

    from sslrun.commands.train.command import Run

# In a checkout, apps/ and configs/ lie beside this package; in a wheel they lie inside it.
if not os.path.isdir(os.path.join(__path__[0], "apps")):
    __path__.append(os.path.dirname(__path__[0]))


def train(*overrides: str, config: Mapping | None = None, dataset: Any = None, val_dataset: Any = None) -> "Run":
    """Pretrain, or continue the run in `run.dir`, and return the run's `dir`, `step`, `metrics` and `stopped_by`.

        run = sslrun.train("loss=dino", "run.dir=runs/a", config={"train": {"epochs": 10}}, dataset=images)

    `overrides` are those of `sslrun train`, and win over the nested dict `config`. A dataset has `__len__` and
    `__getitem__`, and gives an image or an (image, label) pair. An image is a Pillow image, an array
    [height, width(, channels)], a tensor [channels, height, width], bytes or a path.

    Bad input raises UserError, and any other failure RunError. Ctrl-C saves, and then raises KeyboardInterrupt.
    """
    return _calls().train(overrides, config, dataset, val_dataset)


def evaluate(*overrides: str, config: Mapping | None = None, dataset: Any = None, val_dataset: Any = None) -> Any:
    """Score a network, and return the dict that `out=FILE.json` holds, or None if a fine-tuning has stopped early.

        scores = sslrun.evaluate("run.dir=runs/a", "eval=knn", dataset=train_set, val_dataset=test_set)

    The arguments are as for `train`.
    """
    return _calls().evaluate(overrides, config, dataset, val_dataset)


def embed(
    *overrides: str, config: Mapping | None = None, dataset: Any = None, val_dataset: Any = None
) -> "dict[str, np.ndarray]":
    """Encode images, and return the arrays that `out=FILE.npz` holds, such as `features` and `labels`.

        features = sslrun.embed("run.dir=runs/a", dataset=images)["features"]

    The arguments are as for `train`.
    """
    return _calls().embed(overrides, config, dataset, val_dataset)


def export(*overrides: str, config: Mapping | None = None) -> Path:
    """Write a backbone for transformers, torchvision, timm or ONNX, and return the file or the folder.

        path = sslrun.export("run.dir=runs/a", "out=backbone.safetensors")
        folder = sslrun.export("run.dir=runs/a", "format=transformers", "out=my-model")

    The arguments are as for `train`.
    """
    return _calls().export(overrides, config)


def _calls() -> Any:
    """Import the functions' code, and with it torch, when the first is called."""
    return importlib.import_module("sslrun.api.calls")


def load(run: str | os.PathLike, checkpoint: str = "newest", *, model: Mapping | None = None) -> tuple[Any, Any]:
    """Return a backbone, on the CPU and in eval mode, and the function from an image or its path to its input.

        backbone, preprocess = sslrun.load("runs/photos")
        features = backbone(preprocess("cat.jpg")[None])

        backbone, preprocess = sslrun.load("hf://facebook/dinov2-small")
        (patches,) = backbone.feature_maps(preprocess("cat.jpg")[None])  # [1, width, rows, columns]

    `run` is a run folder, one checkpoint's folder, what `export` wrote, a model on the Hugging Face hub or its folder,
    or a published weights file. `checkpoint` chooses the "newest" or the "best" of a run. `model` has the keys of
    `model` that a file does not tell, such as {"heads": 16}.
    """
    return importlib.import_module("sslrun.api.load").load_backbone(run, checkpoint, model)
