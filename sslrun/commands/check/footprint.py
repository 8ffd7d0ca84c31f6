"""Measures the size of a method's state, and the memory that a rank may use."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from sslrun.engines.memory import Footprint
from sslrun.models.backbone import units_of
from sslrun.runtime import comm
from sslrun.teacher.network import TeacherNetwork
from sslrun.training.learner import Learner


def measure_footprint(learner: Learner) -> Footprint:
    """Return the sizes of the whole method's state. All ranks call this together, after a step."""
    precision = learner.engine.precision
    itemsize = precision.dtype.itemsize
    parameters = itemsize * _elements(learner.method)
    units = [itemsize * _elements(unit) for unit in units_of(learner.method)]
    trainable_sizes = tuple(weight.numel() for weight in learner.method.parameters() if weight.requires_grad)
    written = {name: shard.tensor.nbytes for name, shard in learner.state().items() if shard.write}
    own_optimizer = sum(size for name, size in written.items() if name.startswith("optim/"))
    optimizer, checkpoint = comm.sum_(torch.tensor([own_optimizer, sum(written.values())])).tolist()
    teachers = [module for module in learner.method.modules() if isinstance(module, TeacherNetwork)]
    layers = [layer for teacher in teachers for layer in teacher.roundable_layers(precision.autocast_dtype)]
    roundable = itemsize * sum(map(_elements, layers))
    return Footprint(
        parameters=parameters,
        gradients=itemsize * sum(trainable_sizes),
        optimizer=optimizer,
        largest_unit=max(units, default=0),
        outside_units=parameters - sum(units),
        itemsize=itemsize,
        checkpoint=checkpoint,
        trainable_sizes=trainable_sizes,
        roundable=roundable,
    )


def _elements(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def memory_capacity(device: torch.device, ranks_here: int) -> int:
    """Return the bytes that one rank may use: its GPU, or its share of the machine or of the job's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for file in _cgroup_limit_files():
            with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                limits.append(int(file.read_text()))
    return min(limits) // ranks_here


def _cgroup_limit_files() -> Iterator[Path]:
    """Yield the files that may hold a memory limit of this process's cgroup, or of one above it."""
    memberships = Path("/proc/self/cgroup").read_text()
    for controller, path in re.findall(r"^\d+:(|memory):/(.*)$", memberships, re.MULTILINE):
        # Only version 1 of cgroups names the controller.
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for group in (Path(path), *Path(path).parents):
            yield Path("/sys/fs/cgroup", controller, group, name)
