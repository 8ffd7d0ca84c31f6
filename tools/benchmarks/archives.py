"""Zip archives and Parquet files beside a folder, at a usual size and at ten times it. Needs Linux and pyarrow.

Speed is that of a loader worker, which reads shuffled images and makes two crops of each, on one core and with the
files in the page cache. Peak memory is what a process gains by building the index, or by opening it and reading.
The images are a few hundred made-up JPEG files, repeated. In the folder they are hard links.
"""

import argparse
import io
import itertools
import os
import re
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from sslrun.config.compose import compose_config
from sslrun.config.schema import Config
from sslrun.data.sampler import StepSampler
from sslrun.data.sources.parquet.library import pyarrow
from sslrun.data.splits import current_listing, open_splits
from sslrun.data.views.crops import Cropper
from tools.benchmarks.pipeline import use_one_core
from tools.benchmarks.report import alternate, in_fork, print_machine, print_table, ratios, spread

CLASSES = 10
DIFFERENT_IMAGES = 200


class Workload(NamedTuple):
    images: int
    shape: tuple[int, int]
    crop: int
    images_a_round: int


WORKLOADS = {
    "small": Workload(50_000, (32, 32), 32, 1024),
    "photographs": Workload(500, (375, 500), 224, 64),
}


def jpegs(shape: tuple[int, int]) -> list[bytes]:
    """Return smooth pictures with so much noise that they are about as large as photographs of their size."""
    random = np.random.default_rng(0)
    files = []
    for _ in range(DIFFERENT_IMAGES):
        coarse = Image.fromarray(random.integers(40, 216, (8, 8, 3), np.uint8))
        pixels = np.asarray(coarse.resize(shape[::-1], Image.Resampling.BICUBIC))
        file = io.BytesIO()
        Image.fromarray(pixels + random.integers(0, 40, (*shape, 1), np.uint8)).save(file, "JPEG", quality=92)
        files.append(file.getvalue())
    return files


def samples(files: list[bytes], count: int) -> Iterator[tuple[str, bytes, int]]:
    """Yield each image's path, bytes and label. Its number follows its last byte, so that no two are equal."""
    for number in range(count):
        label = number * CLASSES // count
        yield f"class{label}/{number:07}.jpg", files[number % len(files)] + b"%d" % number, label


def write_folder(path: Path, files: list[bytes], count: int) -> None:
    for label in range(CLASSES):
        (path / f"class{label}").mkdir(parents=True)
    first: list[str] = []
    for number, (name, content, _) in enumerate(samples(files, count)):
        if number < len(files):
            (path / name).write_bytes(content)
            first.append(f"{path}/{name}")
        else:
            os.link(first[number % len(files)], f"{path}/{name}")


def zip_writer(compression: int) -> Callable[[Path, list[bytes], int], None]:
    def write(path: Path, files: list[bytes], count: int) -> None:
        with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
            for name, content, _ in samples(files, count):
                archive.writestr(name, content)

    return write


def parquet_writer(group_rows: int | None) -> Callable[[Path, list[bytes], int], None]:
    """The files have pyarrow's defaults, which are Snappy and a dictionary, as most on the hub do."""

    def write(path: Path, files: list[bytes], count: int) -> None:
        rows = [
            {"image": {"bytes": content, "path": name}, "label": label}
            for name, content, label in samples(files, count)
        ]
        arrow = pyarrow()
        arrow.parquet.write_table(arrow.Table.from_pylist(rows), path, row_group_size=group_rows or count)

    return write


CONTENDERS = {
    "folder": ("folder", write_folder),
    "zip, stored": ("zip", zip_writer(zipfile.ZIP_STORED)),
    "zip, deflated": ("zip", zip_writer(zipfile.ZIP_DEFLATED)),
    "Parquet, row groups of 100": ("parquet", parquet_writer(100)),
    "Parquet, one row group": ("parquet", parquet_writer(None)),
}


def write(name: str, path: Path, files: list[bytes], count: int) -> None:
    CONTENDERS[name][1](path, files, count)


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def build_index(config: Config) -> tuple[bytes, float, float]:
    """Return the index, the CPU-seconds that it took, and the peak of memory."""
    before = memory_mib("VmRSS")
    start = time.process_time()
    listing = current_listing(config.data)
    return listing, time.process_time() - start, memory_mib("VmHWM") - before


def reader(config: Config, listing: bytes, workload: Workload) -> Callable[[], float]:
    """Each call crops the next shuffled images, and returns how many a CPU-second."""
    source = open_splits(config.data, listing, match=False).train
    cropper = Cropper(source, workload.crop, config.views, replace=False)
    batch_size = min(32, len(source))
    sampler = StepSampler(len(source), batch_size, seed=0)
    steps = itertools.count()

    def rate() -> float:
        start = time.process_time()
        batches = itertools.islice(steps, workload.images_a_round // batch_size)
        images = sum(len(cropper(sampler[step]).labels) for step in batches)
        return images / (time.process_time() - start)

    rate()
    return rate


def peak_of_reading(config: Config, listing: bytes, workload: Workload) -> float:
    before = memory_mib("VmRSS")
    reader(config, listing, workload)()
    return memory_mib("VmHWM") - before


def measure(workload: Workload, files: list[bytes], count: int, rounds: int) -> list[tuple[str, ...]]:
    """Return a row for each contender. Memory is measured in forks, before this process has read anything."""
    configs = {}
    listings = {}
    costs = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        for number, (name, (kind, _)) in enumerate(CONTENDERS.items()):
            path = Path(scratch, f"{number}.{kind}")
            in_fork(write, name, path, files, count)
            configs[name] = compose_config(f"data={kind}", f"data.path={path}", f"data.size={workload.crop}")
            listings[name], seconds, indexing_mib = in_fork(build_index, configs[name])
            reading_mib = in_fork(peak_of_reading, configs[name], listings[name], workload)
            costs[name] = (f"{seconds:.1f}", f"{indexing_mib:,.0f}", f"{reading_mib:,.0f}")
        rates = alternate({name: reader(configs[name], listings[name], workload) for name in CONTENDERS}, rounds)
    return [
        (f"{count:,}", name, spread(rates[name]), ratios(rates[name], rates["folder"]), *costs[name])
        for name in CONTENDERS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--times", type=float, nargs="+", default=[1, 10], help="multiples of the usual size")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print_machine("pyarrow")
    use_one_core()
    header = ["images", "source", "images a CPU-second", "over the folder", "indexing, CPU s"]
    header += ["peak while indexing, MiB", "peak while reading, MiB"]
    for name in args.workloads:
        workload = WORKLOADS[name]
        files = jpegs(workload.shape)
        height, width = workload.shape
        size = sum(map(len, files)) / len(files)
        print(f"{name}: {width} x {height} pixels, {size / 1000:.1f} kB each, crops of {workload.crop}\n")
        counts = [round(times * workload.images) for times in args.times]
        print_table(header, [row for count in counts for row in in_fork(measure, workload, files, count, args.rounds)])


if __name__ == "__main__":
    main()
