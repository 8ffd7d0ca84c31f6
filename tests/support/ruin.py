"""A small network with good features, and a real training that ruins them within a few steps."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from sslrun.models.build import build_backbone
from tests.support.images import texture
from tests.support.objects import config_of

CLASSES = 15
NETWORK = ["model=convnet", "model.width=8", "data.size=16"]
RUN = [*NETWORK, "loss.hidden_dim=16", "loss.output_dim=8", "train.batch_size=12", "data.workers=0", "optim=adamw"]
RUN += ["data.mean=[0.5,0.5,0.5]", "data.std=[0.25,0.25,0.25]", "data=folder", "train.precision=fp64"]
RUN += ["train.steps=4", "eval.every_steps=2", "eval.batch_size=30", "eval.k=5", "adapt=none"]
RUINOUS = "optim.lr=1"
HARMLESS = "optim.lr=1e-9"


def _under_colours(grey, random):
    """Return the image under strong colours, which say nothing and add up to no brightness."""
    colours = texture(16, 16, seed=random.integers(CLASSES, 2**31)) / 2
    return Image.fromarray((grey + colours - colours.mean(axis=2, keepdims=True)).clip(0, 255).astype(np.uint8))


def write_patterns(root, count, seed, labelled=True):
    """Each class is a faint grey pattern."""
    random = np.random.default_rng(seed)
    for index in range(count):
        label = index % CLASSES
        grey = 96 + texture(16, 16, seed=label)[..., :1] / 4
        folder = root / f"class{label:02d}" if labelled else root
        folder.mkdir(parents=True, exist_ok=True)
        _under_colours(grey, random).save(folder / f"{index:03d}.png")


def write_start(path):
    """Its first layer sees only brightness. That makes it good, until large steps open it to the colours."""
    torch.manual_seed(0)
    tensors = build_backbone(config_of(*NETWORK).model, 16).state_dict()
    filters = next(iter(tensors.values()))
    filters.copy_(filters[:, :1].clone())
    save_file(tensors, path)


class Ruinable(NamedTuple):
    """The good weights, and the overrides of a run from them with each kind of data."""

    weights: Path
    validated: list[str]
    labelled: list[str]
    unlabelled: list[str]


def write_ruinable(root):
    write_patterns(root / "train", 120, seed=0)
    write_patterns(root / "val", 60, seed=1)
    write_patterns(root / "flat", 120, seed=0, labelled=False)
    weights = root / "start.safetensors"
    write_start(weights)
    common = [*RUN, f"model.weights={weights}"]
    labelled = [*common, f"data.path={root / 'train'}"]
    validated = [*labelled, f"data.val_path={root / 'val'}", "monitor.knn_images=0"]
    return Ruinable(weights, validated, labelled, [*common, f"data.path={root / 'flat'}"])


def write_ruinable_scenes(root):
    """Return the overrides of a run from the good weights on images whose masks say where they are bright."""
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        for kind in ("images", "masks"):
            (root / split / kind).mkdir(parents=True)
        for index in range(24):
            mask = random.integers(0, 2, (2, 2), np.uint8).repeat(8, axis=0).repeat(8, axis=1)
            Image.fromarray(mask).save(root / split / "masks" / f"{index:03d}.png")
            _under_colours(118 + 20 * mask[..., None], random).save(root / split / "images" / f"{index:03d}.png")
    write_start(root / "start.safetensors")
    keys = {"path": "train/images", "val_path": "val/images", "masks": "train/masks", "val_masks": "val/masks"}
    data = [f"data.{key}={root / folder}" for key, folder in keys.items()]
    return [*RUN, f"model.weights={root / 'start.safetensors'}", *data]


def judgements(folder):
    """Return those in verdict.json in order, with figures rounded as far as ranks may differ."""
    last = json.loads(Path(folder, "verdict.json").read_text(), parse_float=lambda text: round(float(text), 6))
    del last["format"]
    return [*last.pop("earlier"), last]
