"""Finds the files of the teacher's cache for a set of images.

A folder is named after all that decides the teacher's output for an image, and a file after its images' bytes.
So nothing has to be marked as outdated: other images, views or weights look for other names.
"""

import dataclasses
import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import Dataset

from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.loading.workers import in_workers
from sslrun.data.source import Source, UnreadableImage, values_of
from sslrun.errors import UserError
from sslrun.runtime import comm
from sslrun.runtime.atomic_files import user_cache_folder
from sslrun.runtime.processes import control
from sslrun.runtime.rank_sync import Advance
from sslrun.teacher.chunk_file import ChunkFormat
from sslrun.teacher.config import TeacherConfig
from sslrun.teacher.encoder import CHUNK_IMAGES, Group, TeacherEncoder

Content = TypeVar("Content")

FORMAT = 1
"""Raise it with any change to the files, to the fixed views or to how pixels reach the teacher."""


class Chunk(NamedTuple):
    path: Path
    group: Group


@dataclass(frozen=True)
class CacheFiles:
    """Names the files that one set of images needs, which may not exist yet."""

    source: Source
    format: ChunkFormat
    chunks: list[list[Chunk]]
    """There is a list for each view, in the order of the images."""

    def __iter__(self) -> Iterator[Chunk]:
        return (chunk for of_view in self.chunks for chunk in of_view)

    def boxes(self, chunk: Chunk) -> np.ndarray | None:
        """Return the boxes in a file, with NaN for an unreadable image, or None if the file is missing or not whole."""
        return self.format.read_boxes(chunk.path, len(chunk.group.indices))


def cache_root(config: TeacherConfig) -> Path:
    if config.cache_dir:
        return Path(config.cache_dir)
    return user_cache_folder("teacher")


def description(encoder: TeacherEncoder) -> dict[str, Any]:
    """Return all that decides the teacher's output for a view of an image."""
    spec = encoder.spec
    pixel_format = PixelFormat.of(encoder.data)
    return {
        "format": FORMAT,
        "checksum": spec.checksum,
        "model": spec.architecture,
        "input": dataclasses.asdict(spec.input),
        "pixels": pixel_format and pixel_format.keys(),
        "map_shape": spec.map_shape,
        "precision": encoder.precision.name,
        "device": encoder.precision.device.type,
    }


def cache_folder(config: TeacherConfig, encoder: TeacherEncoder) -> Path:
    text = json.dumps(description(encoder), sort_keys=True)
    return cache_root(config) / hashlib.sha256(text.encode()).hexdigest()[:32]


def chunk_format(encoder: TeacherEncoder) -> ChunkFormat:
    return ChunkFormat(encoder.spec.feature_dim, encoder.spec.map_shape, encoder.dtype)


def chunk_count(source: Source) -> int:
    return math.ceil(len(source) / CHUNK_IMAGES)


def find_files(
    config: TeacherConfig, encoder: TeacherEncoder, source: Source, numbers: Sequence[int], advance: Advance
) -> CacheFiles:
    """Read the bytes of the images in the chunks with these numbers, on all ranks together, and name their files."""
    own_numbers = numbers[comm.rank() :: comm.world_size()]
    rounds = math.ceil(len(numbers) / comm.world_size())
    # A Dataset's array has no file, and its `content` may keep only 8 bits.
    with_values = source.digest is not None and PixelFormat.of(encoder.data) is not None
    digests = in_workers(_Digests(source, with_values), own_numbers, min(encoder.workers, len(own_numbers)))
    own = []
    try:
        for done in range(rounds):
            advance(done / rounds)
            if done < len(own_numbers):
                own.append((own_numbers[done], next(digests)))
    finally:
        del digests  # This ends the workers, which a traceback would keep alive.
    folder = cache_folder(config, encoder)
    named = sorted(comm.gather_items(own))
    chunks = [
        [Chunk(folder / f"{digest}-{view}", Group(view, _indices(source, number))) for number, digest in named]
        for view in range(config.cache_views)
    ]
    return CacheFiles(source, chunk_format(encoder), chunks)


def once_visible(path: Path, read: Callable[[Path], Content | None], deadline: float) -> Content:
    """Return what `read` makes of a file that another rank has written, waiting until `time.monotonic()` is `deadline`.

    A network file system may remember for a while that the name was missing.
    """
    while True:
        content = read(path)
        control.beat()
        if content is not None:
            return content
        if time.monotonic() > deadline:
            raise UserError(
                f"Rank {comm.rank()} cannot see {str(path)!r} of the teacher's cache.\n"
                "Choose a teacher.cache_dir on a file system that all nodes share."
            )
        time.sleep(0.5)


def _indices(source: Source, number: int) -> np.ndarray:
    return np.arange(number * CHUNK_IMAGES, min(len(source), (number + 1) * CHUNK_IMAGES))


@dataclass
class _Digests(Dataset):
    source: Source
    with_values: bool

    def __getitem__(self, number: int) -> str:
        """Return the hash of a chunk's images, and of its number, from which their fixed views follow."""
        digest = hashlib.sha256(b"%d" % number)
        for index in _indices(self.source, number).tolist():
            try:
                content = self.source.content(index)
                if self.with_values:
                    content += values_of(self.source.open(index)).tobytes()
            except UnreadableImage:
                content = b""
            digest.update(b";%d:" % len(content))
            digest.update(content)
        return digest.hexdigest()[:32]
