"""Refuses an output that would not fit, before any image is encoded."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from sslrun.commands.check.footprint import memory_capacity
from sslrun.errors import UserError
from sslrun.runtime.atomic_files import nearest_existing, partial_of

_USABLE_MEMORY = 0.8
"""The rest is left to the network, the batches and other programs."""


def require_room(shape: Sequence[int], out: Path) -> None:
    """Raise a UserError unless float32 features of this shape fit both in memory and on the disk of `out`.

    Memory counts since they are collected there, and since NumPy reads an .npz file's array whole.
    """
    needed = 4 * math.prod(shape)
    memory = int(_USABLE_MEMORY * memory_capacity(torch.device("cpu"), ranks_here=1))
    folder = nearest_existing(out.parent)
    disk = shutil.disk_usage(folder).free
    if partial_of(out).is_file():  # A killed command has left it, and this one writes over it.
        disk += partial_of(out).stat().st_size
    room = min(memory, disk)
    if needed <= room:
        return
    limit = f"{_size(memory)} of memory can be used"
    cures = [f"Embed at most {room * shape[0] // needed:,} images at a time, from a subfolder or a list"]
    if disk < memory:
        limit = f"the disk of {str(folder)!r} has {_size(disk)} free"
        cures.append("choose another out")
    if len(shape) > 2:
        cures += ["lower data.size", "use eval.features=image"]
    raise UserError(
        f"The features would not fit: {list(shape)} in float32 is {_size(needed)}, and {limit}.\n{', or '.join(cures)}."
    )


def _size(count: int) -> str:
    if count < 2**30:
        return f"{count / 2**20:,.1f} MiB"
    return f"{count / 2**30:,.1f} GiB"
