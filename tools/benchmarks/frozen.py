"""Measures a step of each way to adapt: its time, and its memory for activations and optimizer state."""

import argparse
import functools
import time
from pathlib import Path

import torch
from torch import Tensor

from sslrun.commands.train.method import build_learner, fit_to_data
from sslrun.config.compose import compose_config
from sslrun.data.loading.loader import Loader
from sslrun.data.sampler import StepSampler
from sslrun.data.splits import open_splits
from sslrun.runtime.hardware import keep_freed_memory
from sslrun.runtime.precision import Precision
from sslrun.schedules import Progress
from tools.benchmarks.held_bytes import held_bytes
from tools.benchmarks.report import alternate, best_device, print_machine, print_table, ratios

_REFERENCE = "adapt=full"
_CONTENDERS = (
    _REFERENCE,
    "adapt=last_blocks adapt.blocks=3",
    "adapt=lora",
    "adapt=full adapt.anchor=0",
    "adapt=last_blocks adapt.blocks=3 adapt.anchor=0",
)
_MIB = 2**20


class _Stepper:
    """Takes steps on one batch, in the middle of the schedule, when the backbone trains."""

    def __init__(self, overrides: list[str], device: torch.device) -> None:
        config = compose_config(*overrides)
        source = open_splits(config.data).train
        config, _ = fit_to_data(config, source)
        precision = Precision.resolve(config.train.precision, device)
        sampler = StepSampler(len(source), config.train.batch_size, config.seed, 0, 1)
        (self._batch,) = Loader(source, config.data, config.views, precision, 0).augmented(sampler, range(1), True)
        self._progress = Progress(500, 1000, sampler.steps_per_epoch)
        self._learner = build_learner(config, precision)
        self._learner.backprop.rehearse(self._batch, self._progress)
        self.seconds(1)

    def seconds(self, steps: int) -> float:
        start = time.perf_counter()
        losses = [self._learner.step(self._batch, self._progress).loss for _ in range(steps)]
        losses[-1].item()  # This waits for a GPU.
        return (time.perf_counter() - start) / steps

    def memory(self) -> tuple[int, int]:
        """Return the bytes that autograd keeps for backward, apart from the weights, and those of the optimizer."""
        saved = {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.seconds(1)
        weights = list(self._learner.method.parameters())
        for weight in weights:
            saved.pop(weight.untyped_storage().data_ptr(), None)
        return sum(saved.values()), held_bytes(list(weights), self._learner.optimizer)["optimizer"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="A folder of images.")
    parser.add_argument("overrides", nargs="*", help="Keys for every contender, such as data.size=56.")
    parser.add_argument("--rounds", type=int, default=5, help="The number of turns that each contender takes.")
    parser.add_argument("--steps", type=int, default=3, help="The number of steps in a turn.")
    options = parser.parse_args()
    print_machine(device=best_device())
    keep_freed_memory()
    common = ["model.weights=hf://facebook/dinov2-small", "data=folder", f"data.path={options.images}"]
    device = torch.device(best_device())
    steppers = {keys: _Stepper([*common, *options.overrides, *keys.split()], device) for keys in _CONTENDERS}
    turns = {keys: functools.partial(stepper.seconds, options.steps) for keys, stepper in steppers.items()}
    seconds = alternate(turns, options.rounds)
    memory = {keys: stepper.memory() for keys, stepper in steppers.items()}
    rows = [
        [
            f"`{keys}`",
            ratios(seconds[_REFERENCE], seconds[keys]),
            *(f"{size / _MIB:,.0f}" for size in memory[keys]),
            f"{sum(memory[keys]) / sum(memory[_REFERENCE]):.2f}",
        ]
        for keys in _CONTENDERS
    ]
    print_table(["keys", "times as fast", "activations, MiB", "optimizer, MiB", "share of the memory"], rows)
