"""Notes the images that have gone missing, so that a run can go back to before a storage outage.

When an image goes missing, nobody can tell an outage from a deletion. So the run replaces the image, holds on to its
last checkpoint, and looks again at each save and each start. An image that is back proves an outage. One that stays
away for long enough counts as deleted, and the checkpoint is let go.
"""

import contextlib
import json
import os
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sslrun.data.loading.unreadable import Skip
from sslrun.data.masks.values import read_mask
from sslrun.data.source import Source, UnreadableImage, values_of
from sslrun.runtime.atomic_files import write_atomically

_WATCHED_EPOCHS = 2
"""Within these, every image is read, so a large outage exceeds `data.max_bad_fraction`."""
_LEAST_WATCHED_STEPS = 1000
_LOOKING_S = 10
"""A look for the missing images ends after this long, since each may take seconds while the storage is away."""


class Miss(NamedTuple):
    """An image that could not be read."""

    source: int
    """It is 0 for the training images, and 1 for those of validation."""
    image: int
    name_checksum: int
    """The validation images are listed anew at each start, so another may have taken this one's place."""
    clean_step: int
    """The weights of this step were not affected, though its validation may have been."""
    saved_step: int
    """The step of the newest checkpoint at the time, or 0 if there was none."""
    listed: int
    """How many rows skipped.tsv had before."""
    mask: str = ""
    """If the image was read with a mask, this is its path, and both have to be back."""


class Outage(Exception):
    """Raised on all ranks when a missing image is back."""

    def __init__(self, miss: Miss) -> None:
        self.miss = miss


class MissingImages:
    """The misses that are being watched, in their order, with a file that outlives a kill. Only rank 0 has any."""

    def __init__(self, path: Path, sources: Sequence[Source | None], are_expected: bool = False) -> None:
        """Missing images `are_expected` on storage that keeps failing, where going back would never end."""
        self.are_expected = are_expected
        self._path = path
        self._sources = sources
        self._misses: list[Miss] = []

    def read(self) -> None:
        """Take up the misses of earlier invocations. A damaged line is passed over."""
        self._misses = []
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError, RecursionError):
                    miss = Miss(**json.loads(line))
                    if self._is_possible(miss):
                        self._misses.append(miss)

    def _is_possible(self, miss: Miss) -> bool:
        *numbers, mask = miss
        if not (all(type(number) is int and number >= 0 for number in numbers) and isinstance(mask, str)):
            return False
        if miss.source >= len(self._sources):
            return False
        source = self._sources[miss.source]
        if source is None or miss.image >= len(source):
            return False
        return miss.name_checksum == _name_checksum(source, miss.image)

    @property
    def clean_step(self) -> int | None:
        """Return the last step that no watched miss has affected, or None if there is no such miss."""
        return min((miss.clean_step for miss in self._misses), default=None)

    def miss_of(self, skip: Skip, clean_step: int, saved_step: int, listed: int) -> Miss:
        images = self._sources[skip.source]
        assert images is not None
        checksum = _name_checksum(images, skip.image)
        return Miss(skip.source, skip.image, checksum, clean_step, saved_step, listed, skip.mask)

    def add(self, misses: list[Miss]) -> None:
        if misses:
            self._misses += misses
            with open(self._path, "a") as file:
                file.write(_lines(misses))

    def first_that_is_back(self) -> Miss | None:
        """Return the earliest miss whose image can be read now."""
        deadline = time.monotonic() + _LOOKING_S
        for miss in sorted(self._misses, key=lambda miss: miss.clean_step):
            source = self._sources[miss.source]
            assert source is not None
            with contextlib.suppress(UnreadableImage):
                values_of(source.open(miss.image), (0, 0, 1, 1))
                source.content(miss.image)  # Of a large file, only the start has been read so far.
                if miss.mask:
                    read_mask(miss.mask)
                return miss
            if time.monotonic() > deadline:
                break
        return None

    def keep_before(self, step: int) -> None:
        """Forget the misses from this step on, as when those steps will run again."""
        self._misses = [miss for miss in self._misses if miss.clean_step < step]
        if self._misses:
            write_atomically(self._path, _lines(self._misses))
        else:
            self._path.unlink(missing_ok=True)

    def forget(self) -> None:
        self.keep_before(0)

    def forget_if_old(self, step: int, steps_per_epoch: int) -> None:
        """Take the images for deleted, once the first has stayed away for long enough."""
        watched_steps = max(_WATCHED_EPOCHS * steps_per_epoch, _LEAST_WATCHED_STEPS)
        if self.clean_step is not None and step > self.clean_step + watched_steps:
            self.forget()


def _lines(misses: list[Miss]) -> str:
    return "".join(json.dumps(miss._asdict()) + "\n" for miss in misses)


def _name_checksum(source: Source, image: int) -> int:
    """Return a number for an image's name without its folders, since the data may be moved."""
    return zlib.crc32(os.path.basename(source.name(image)).encode(errors="backslashreplace"))
