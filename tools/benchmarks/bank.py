"""Measures what a memory bank for many images adds to a rank's peak memory, on the CPU.

As in a resumed run, each rank builds DeepCluster v2, loads a checkpoint, clusters, takes a step and saves. That is
done with a small bank and with a large one. A checkpoint's pages count too, while the system maps them for reading.
"""

import argparse
import dataclasses
import functools
import json
import resource
import tempfile
from pathlib import Path

import torch

from sslrun.checkpoint.tensors import TensorReader, snapshot, write_file
from sslrun.commands.train.method import build_learner
from sslrun.config.compose import compose_config
from sslrun.data.loading.loader import Loader
from sslrun.data.sampler import StepSampler
from sslrun.data.splits import open_splits
from sslrun.engines.config import ENGINES
from sslrun.launch.local import LocalRanks
from sslrun.runtime import comm
from sslrun.runtime.precision import Precision
from sslrun.schedules import Progress
from sslrun.training.learner import Learner
from tools.benchmarks.report import print_machine, print_table

_SMALL_BANK = 3000
_STAGES = ("built", "loaded", "clustered", "stepped", "saved")
# One short k-means needs the memory of many long ones, and fewer clusters only make its blocks longer.
_KEYS = ["loss.output_dim=128", "loss.prototypes=256", "loss.kmeans_iterations=1", "train.batch_size=16"]


def _save(learner: Learner, folder: Path) -> None:
    name = f"{comm.rank()}.safetensors"
    entry = write_file(folder / name, snapshot(learner.state()))
    shapes = dict(comm.gather_items([(key, shard.shape) for key, shard in learner.state().items()]))
    manifest = {"shapes": shapes, "files": dict(comm.gather_items([(name, entry)]))}
    if comm.rank() == 0:
        (folder / "manifest.json").write_text(json.dumps(manifest))


def _save_the_start(keys: list[str], folder: Path, device: torch.device, cores: int) -> None:
    _save(build_learner(compose_config(*keys), Precision("fp32", device)), folder)


def _measure(keys: list[str], folder: Path, device: torch.device, cores: int) -> None:
    """Write this rank's peak in MB after each of the stages."""
    peaks = []

    def note_peak() -> None:
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6)

    config = compose_config(*keys)
    precision = Precision("fp32", device)
    source = open_splits(config.data).train
    sampler = StepSampler(_SMALL_BANK, config.train.batch_size, 0, comm.rank(), comm.world_size())
    (batch,) = Loader(source, config.data, config.views, precision, 0).augmented(sampler, [0], replace=True)
    progress = Progress(step=1, total_steps=2, steps_per_epoch=1)
    learner = build_learner(config, precision)
    note_peak()
    learner.load(TensorReader(folder, json.loads((folder / "manifest.json").read_text())))
    note_peak()
    learner.method.before_epoch(lambda: iter(()), progress)
    note_peak()
    learner.backprop.rehearse(batch, progress)
    learner.step(batch, progress)
    note_peak()
    _save(learner, folder)
    note_peak()
    torch.save(peaks, folder / f"{comm.rank()}.peaks")


def peaks_of(engine: str, ranks: int, images: int) -> torch.Tensor:
    """Return the largest peak of any rank after each stage."""
    keys = ["loss=deepcluster_v2", *_KEYS, f"loss.images={images}", f"distributed={engine}"]
    distributed = dataclasses.replace(compose_config(*keys).distributed, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        for work in (_save_the_start, _measure):
            failure = LocalRanks(functools.partial(work, keys, Path(folder)), ranks, distributed).run()
            if failure:
                raise failure.as_error()
        return torch.tensor([torch.load(path, weights_only=True) for path in Path(folder).glob("*.peaks")]).amax(dim=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_300_000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    options = parser.parse_args()
    print_machine()
    rows = []
    for engine in options.engines:
        added = peaks_of(engine, options.ranks, options.images) - peaks_of(engine, options.ranks, _SMALL_BANK)
        rows.append([engine, *added.tolist()])
    print_table(["MB added to the peak", *_STAGES], rows)
