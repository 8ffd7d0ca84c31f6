"""Deep and multi-band images."""

import json
from pathlib import Path

import numpy as np
import tifffile

from sslrun.data.source import NO_LABEL, Bands, Source, cut
from tests.support.commands import checkpoints

LEVELS = np.array([1300, 1100, 1000, 900, 1200, 2000, 2400, 2300, 700, 12, 1800, 1100, 2600])
SPREADS = np.array([250, 330, 400, 600, 570, 860, 1100, 1100, 400, 3, 1000, 760, 1200]) // 3
"""These resemble the 13 bands of Sentinel-2."""
TELLING_BAND = 9


class Held:
    reductions = (1,)

    def __init__(self, values, nodata=None):
        self.shape = values.shape[:2]
        self.bands = Bands(values.shape[2], values.dtype, ordinary=False, nodata=nodata)
        self._values = values
        self.boxes = []

    def values(self, box=None, window=None):
        self.boxes.append(box)
        return cut(self._values, box)


class HeldSource(Source):
    """Arrays [height, width, bands], which need no files."""

    def __init__(self, arrays, nodata=None):
        super().__init__(np.full(len(arrays), NO_LABEL), [])
        self.pictures = [Held(values, nodata) for values in arrays]

    def name(self, index):
        return str(index)

    def open(self, index):
        return self.pictures[index]


def tile(random, label=0, side=16, bands=13):
    """Noise in uint16, in which each label adds three levels to one band."""
    values = LEVELS[:bands] + SPREADS[:bands] * random.standard_normal((side, side, bands))
    values[..., TELLING_BAND : TELLING_BAND + 1] += 3 * label
    return np.rint(values).clip(0).astype(np.uint16)


def write_tiff(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if values.shape[2] == 1:
        tifffile.imwrite(path, values[..., 0])
    else:
        tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig")


def write_tiles(root, count, seed, **options):
    random = np.random.default_rng(seed)
    for index in range(count):
        write_tiff(Path(root, f"class{index % 3}", f"{index:03d}.tif"), tile(random, index % 3, **options))


def write_tile_splits(root, train=36, val=15, **options):
    """Writes root/{train,val}, and returns the overrides that name them."""
    root = Path(root).absolute()
    write_tiles(root / "train", train, 0, **options)
    write_tiles(root / "val", val, 1, **options)
    return ["data=folder", f"data.path={root / 'train'}", f"data.val_path={root / 'val'}"]


def stored_config(folder):
    return json.loads((checkpoints(folder)[-1] / "manifest.json").read_text())["config"]
