"""The input pipeline on one core, beside decoding alone and lightly's transform for SimCLR or DINO.

With --bands, it compares 13 bands of 16 bits with 8-bit RGB instead, both from uncompressed TIFF files.
"""

import argparse
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import Image
from torch.utils.data import DataLoader

from sslrun.commands.train.images import with_settled_bands
from sslrun.config.compose import compose_config
from sslrun.config.schema import Config
from sslrun.data.config import SMALL_IMAGE_SIDE
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.in_memory import cached_if_small
from sslrun.data.loading.loader import Loader
from sslrun.data.sampler import StepSampler
from sslrun.data.splits import open_splits
from sslrun.data.subset import Subset
from sslrun.data.views.crops import Cropper
from sslrun.runtime.hardware import keep_freed_memory
from sslrun.runtime.precision import Precision
from tools.benchmarks.peers.job import Images
from tools.benchmarks.report import alternate, print_machine, print_table, ratios, spread

STAGES = {
    "pillow": "decoding alone, Pillow",
    "decode": "decoding alone, sslrun",
    "workers": "sslrun's worker stage",
    "whole": "sslrun's whole pipeline",
    "lightly": "lightly's transform",
}
KINDS_OF_TIFF = {"8-bit RGB": (3, 8), "13 bands of 16 bits": (13, 16)}
"""Each has this many bands, of this many bits."""


def _lightly_loader(config: Config, paths: list[str], in_memory: bool, batch_size: int) -> DataLoader:
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # Or importing some versions contacts a server.
    from tools.benchmarks.peers.lightly_loop import transform_of

    images = Images([Path(path) for path in paths], in_memory)
    images.transform = transform_of(config.stored())
    return DataLoader(images, batch_size)


def epoch_runner(stage: str, config: Config) -> tuple[Callable[[int], object], int]:
    """A function that runs one epoch of the stage, and the images in it. Small images are held in memory."""
    splits = open_splits(config.data)
    config = with_settled_bands(config, splits, previous=None)
    size, source, pixel_format = config.data.size, splits.train, PixelFormat.of(config.data)
    small = size <= SMALL_IMAGE_SIDE
    source = Subset(source, np.arange(min(len(source), 2048 if small else 200)))
    paths, batch_size = [source.name(index) for index in range(len(source))], 256 if small else 50
    if stage == "pillow":
        return lambda epoch: [Image.open(path).load() and None for path in paths], len(paths)
    if stage == "lightly":
        loader = _lightly_loader(config, paths, small, batch_size)
        return lambda epoch: [None for _ in loader], len(paths)
    if stage == "decode":
        return lambda epoch: [source.open(index).pixels().shape for index in range(len(paths))], len(paths)
    source = cached_if_small(source, config.data.cache_mb * 2**20 if small else 0, size, pixel_format=pixel_format)
    sampler = StepSampler(len(source), batch_size, seed=0)
    cropper = Cropper(source, size, config.views, replace=True, pixel_format=pixel_format)
    ours = Loader(source, config.data, config.views, Precision("fp32", torch.device("cpu")), workers=0)

    def run(epoch: int) -> object:
        steps = range(epoch * sampler.steps_per_epoch, (epoch + 1) * sampler.steps_per_epoch)
        batches = (
            (cropper(sampler[step]) for step in steps) if stage == "workers" else ours.augmented(sampler, steps, True)
        )
        return [None for _ in batches]

    return run, sampler.steps_per_epoch * batch_size


def contender(stage: str, config: Config) -> Callable[[], float]:
    """Each call runs a new epoch, and returns its images a CPU-second."""
    run, images = epoch_runner(stage, config)
    epochs = itertools.count()

    def rate() -> float:
        start = time.process_time()
        run(next(epochs))
        return images / (time.process_time() - start)

    rate()
    return rate


def use_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    keep_freed_memory()  # All share one process, so the peers get this benefit too.


def compare_bands(method: list[str], size: int, rounds: int) -> None:
    """Print the time for each byte of both kinds of file. Noise serves, since no stage looks at the content."""
    side, count = (size, 512) if size <= SMALL_IMAGE_SIDE else (size * 8 // 7, 50)
    random = np.random.default_rng(0)
    contenders, image_bytes = {}, {}
    with tempfile.TemporaryDirectory() as root:
        for kind, (bands, bits) in KINDS_OF_TIFF.items():
            folder = Path(root, str(bands))
            folder.mkdir()
            for number in range(count):
                values = random.integers(0, 2**bits, (side, side, bands)).astype(f"uint{bits}")
                photometric = "rgb" if bands == 3 else "minisblack"
                tifffile.imwrite(folder / f"{number}.tif", values, photometric=photometric, planarconfig="contig")
            image_bytes[kind] = values.nbytes
            keys = ["data=folder", f"data.path={folder}", f"data.size={size}", "data.cache_mb=0", *method]
            for stage in ("workers", "whole"):
                contenders[f"{STAGES[stage]}, {kind}"] = contender(stage, compose_config(*keys))
        rates = alternate(contenders, rounds)
    costs = {
        name: [1e9 / (rate * image_bytes[name.rpartition(", ")[2]]) for rate in found] for name, found in rates.items()
    }
    print_table(
        [f"TIFF of {side} px, views of {size} px", "images a CPU-second", "ns a byte"],
        [(name, spread(rates[name]), spread(costs[name], 2)) for name in rates],
    )
    for stage in ("workers", "whole"):
        rgb, deep = (costs[f"{STAGES[stage]}, {kind}"] for kind in KINDS_OF_TIFF)
        print(f"{STAGES[stage]}, time a byte of 13 bands / of RGB: {ratios(deep, rgb)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    images = parser.add_mutually_exclusive_group(required=True)
    images.add_argument("folder", nargs="?", help="JPEG files")
    images.add_argument("--bands", action="store_true", help="compare 13 bands with RGB, on files that it writes")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--method", choices=("simclr", "dino"), default="simclr")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    print_machine("tifffile" if args.bands else "lightly")
    use_one_core()
    # lightly's SimCLRTransform does not solarize.
    method = ["loss=dino"] if args.method == "dino" else ["views.solarize_p=0"]
    if args.bands:
        compare_bands(method, args.size, args.rounds)
        return
    config = compose_config("data=folder", f"data.path={args.folder}", f"data.size={args.size}", *method)
    stages = list(STAGES)[2 if args.size <= SMALL_IMAGE_SIDE else 0 :]
    rates = alternate({stage: contender(stage, config) for stage in stages}, args.rounds)
    print_table(
        [f"{args.method}, {args.size} px", "images a CPU-second"], [(STAGES[s], spread(rates[s])) for s in stages]
    )
    for first, second in (("workers", "pillow"), ("workers", "decode"), ("whole", "lightly")):
        if second in rates:
            print(f"{STAGES[first]} / {STAGES[second]}: {ratios(rates[first], rates[second])}")


if __name__ == "__main__":
    main()
