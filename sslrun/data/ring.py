"""Shared memory through which workers hand batches to their rank, and on to its device.

A DataLoader would make a new file in /dev/shm for each tensor, and copy it once more to pin it.
"""

import mmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sslrun import processes

_ALIGNMENT = 256


class Parcel(NamedTuple):
    content: int | np.ndarray
    """The number of a slot, or the bytes themselves if they did not fit one."""
    layout: list[tuple[int, torch.Size, torch.dtype]]
    """Each tensor's first byte, shape and type."""
    length: int


class Ring:
    def __init__(self, slots: int, slot_bytes: int, device: torch.device) -> None:
        """Made before the workers start. A parcel lasts until the one `slots` later is packed."""
        shape = slots, _aligned(slot_bytes)
        if processes.START_METHOD == "fork":
            # Its pages cost nothing until they are used, and do not count toward a container's /dev/shm.
            self._slots = torch.frombuffer(mmap.mmap(-1, shape[0] * shape[1]), dtype=torch.uint8).view(shape)
        else:
            self._slots = torch.empty(shape, dtype=torch.uint8).share_memory_()
        self._device = device
        self._copies: torch.cuda.Stream | None = None

    def pack(self, number: int, tensors: list[Tensor]) -> Parcel:
        *starts, length = np.cumsum([0, *(_aligned(tensor.nbytes) for tensor in tensors)]).tolist()
        layout = [(start, tensor.shape, tensor.dtype) for start, tensor in zip(starts, tensors, strict=True)]
        slot, fits = number % len(self._slots), length <= self._slots.shape[1]
        flat = self._slots[slot] if fits else torch.empty(length, dtype=torch.uint8)
        for place, tensor in zip(_views(flat, layout), tensors, strict=True):
            place.copy_(tensor)
        return Parcel(slot if fits else flat.numpy(), layout, length)

    def unpack(self, parcel: Parcel) -> list[Tensor]:
        """On the device. On a CPU they are the slot itself."""
        content = parcel.content
        flat = self._slots[content, : parcel.length] if isinstance(content, int) else torch.from_numpy(content)
        return _views(self._upload(flat) if self._device.type == "cuda" else flat, parcel.layout)

    def _upload(self, flat: Tensor) -> Tensor:
        """The host runs ahead of the GPU, so a copy on its own stream overlaps the previous step."""
        self._copies = self._copies or torch.cuda.Stream(self._device)
        with torch.cuda.stream(self._copies):
            uploaded = flat.to(self._device)
        uploaded.record_stream(torch.cuda.current_stream(self._device))
        return uploaded


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def _views(flat: Tensor, layout: list[tuple[int, torch.Size, torch.dtype]]) -> list[Tensor]:
    return [
        flat[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape) for start, shape, dtype in layout
    ]
