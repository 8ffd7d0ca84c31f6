"""Writes data sets of distinct images, and opens them as a user would who types what each message suggests."""

import os
import shlex
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from sslrun.data.config import DataConfig
from sslrun.data.sources.packed import PackWriter
from sslrun.data.splits import open_splits
from sslrun.errors import UserError


def write_images(*names):
    """Each image's pixels follow from its name, so that none is a copy of another."""
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(zlib.crc32(bytes(name)))
        Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).save(name)


def write_lines(path, *lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def opened(**keys):
    for key in keys.keys() & {"path", "val_path", "root", "val_root"}:
        keys[key] = os.path.abspath(keys[key])
    config = DataConfig(**{"name": "folder", "size": 16, **keys})
    config.check()
    return open_splits(config)


def following_advice(**keys):
    """Return the splits once no message suggests keys any more, and the number of suggestions that were typed."""
    for typed in range(5):
        try:
            splits = opened(**keys)
            advice = [warning for warning in splits.warnings if "type: " in warning]
        except UserError as error:
            assert "type: " in str(error)
            advice = [str(error)]
        if not advice:
            return splits, typed
        for override in shlex.split(advice[0].rpartition("type: ")[2]):
            key, _, value = override.partition("=")
            keys["name" if key == "data" else key.removeprefix("data.")] = value
    raise AssertionError(f"The advice does not end: {advice}")


def labels_by_file(source):
    """Map each image's file name to the names of its classes."""
    found = {}
    for index in range(len(source)):
        if source.label_sets is None:
            labels = [label for label in [source.labels[index]] if label >= 0]
        else:
            labels = np.flatnonzero(source.label_sets[index])
        name = os.path.basename(source.name(index))
        assert name not in found and source.open(index).shape == (16, 16)
        found[name] = [source.classes[label] for label in labels]
    return found


def write_pack(folder, source):
    Path(folder).parent.mkdir(exist_ok=True)
    writer = PackWriter(Path(folder), source, 2**20)
    for index in range(len(source)):
        writer.add(index, source.content(index), "jpg")
    writer.finish()
