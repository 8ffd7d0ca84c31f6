"""Small scenes with segmentation masks."""

from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200)], np.uint8)
SHAPES = [(24, 32), (32, 24), (24, 32), (20, 61), (25, 25)]


def scene(height, width, seed):
    """An image and its mask: three classes in blocks, each leaning to its colour, and an ignored line."""
    random = np.random.default_rng(seed)
    blocks = Image.fromarray(random.permutation(np.arange(9, dtype=np.uint8) % 3).reshape(3, 3))
    mask = np.array(blocks.resize((width, height), Image.Resampling.NEAREST))
    pixels = (COLOURS[mask] + random.integers(-90, 91, (height, width, 3))).clip(0, 255).astype(np.uint8)
    mask[height // 2] = 255
    return pixels, mask


def write_split(root, count, seed, shapes=SHAPES):
    for index in range(count):
        pixels, mask = scene(*shapes[index % len(shapes)], seed=1000 * seed + index)
        for kind, array in (("images", pixels), ("masks", mask)):
            (root / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(root / kind / f"{index:03d}.png")


def write_scenes(root, train=13, val=7, shapes=SHAPES):
    """Writes root/{train,val}/{images,masks}, and returns the overrides that name them."""
    root = Path(root).absolute()
    write_split(root / "train", train, 0, shapes)
    write_split(root / "val", val, 1, shapes)
    keys = {"path": "train/images", "val_path": "val/images", "masks": "train/masks", "val_masks": "val/masks"}
    return ["data=folder", *(f"data.{key}={root / folder}" for key, folder in keys.items())]
