"""Small stand-ins for the files that the manual's reader would have."""

import json
import re
import shutil
from pathlib import Path

import torch
import torchvision

from sslrun.models.build import build_backbone
from tests.support.bands import write_tiles
from tests.support.commands import ROOT, train
from tests.support.images import write_classes, write_image
from tests.support.masks import write_scenes
from tests.support.objects import config_of
from tests.support.tars import write_tar


def classes(count=12):
    return lambda path: write_classes(path, count, seed=len(str(path)))


def listed(path):
    provide("birds")
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{file.relative_to('birds')},{file.parent.name}\n" for file in Path("birds").glob("*/*")))


def catalog(path):
    provide("photos/train photos/val")
    path.write_text(json.dumps({"imagenet1k_folder": {s: [f"photos/{s}", "<unused>"] for s in ("train", "val")}}))


def shards(path):
    provide("birds")
    files = {str(file.relative_to("birds")): file.read_bytes() for file in Path("birds").glob("*/*")}
    for split in ("train", "val"):
        write_tar(path / f"{split}-0000.tar", files)


def ct_scans(path):
    import pydicom.examples

    path.mkdir()
    for number in range(4):
        pydicom.examples.ct.save_as(path / f"slice{number}.dcm")


def behind(prefix, network):
    return {prefix + name: tensor for name, tensor in network.state_dict().items()}


def vit_small():
    """With the depth that the tests append."""
    return build_backbone(config_of("model=vit_small", "model.depth=1", "model.patch_size=16").model, 224).plain()


def vissl(path, trunk):
    torch.save({"classy_state_dict": {"base_model": {"model": {"trunk": trunk}}}}, path)


def run(path):
    provide("photos/train photos/val")
    data = ["data=folder", "data.path=photos/train", "data.val_path=photos/val", "data.size=16"]
    train(*data, "model=vit_mini", "model.depth=1", "train.batch_size=4", "train.steps=2", f"run.dir={path}")


INPUTS = {
    **dict.fromkeys(["photos/train", "photos/val", "pets/test", "cifar10/train", "cifar10/test"], classes()),
    **dict.fromkeys(["imagenet/val", "new_photos", "birds"], classes()),
    "pets/train": classes(60),  # A tenth of it must fill a batch.
    "imagenet/train": classes(64),  # Two images for each of 32 ranks.
    "cat.jpg": write_image,
    "lists/train.csv": listed,
    "lists/val.csv": listed,
    "dataset_catalog.json": catalog,
    "shards": shards,
    "streets": write_scenes,
    "sentinel/train": lambda path: write_tiles(path, 12, seed=0),
    "sentinel/val": lambda path: write_tiles(path, 12, seed=1),
    "ct_scans": ct_scans,
    "dino.pth": lambda path: torch.save({"teacher": behind("backbone.", vit_small())}, path),
    "dino_deits16.torch": lambda path: vissl(path, behind("", vit_small())),
    "model_final_checkpoint_phase999.torch": lambda path: vissl(
        path, behind("_feature_blocks.", torchvision.models.resnet50())
    ),
    "docs/example": lambda path: shutil.copytree(ROOT / path, path),
}


def provide(code):
    """Writes the inputs that `code` names."""
    for name, write in INPUTS.items():
        if re.search(rf"(?<![\w/]){re.escape(name)}\b", code) and not Path(name).exists():
            write(Path(name))
