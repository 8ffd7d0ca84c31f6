"""Computes the files that the teacher's cache lacks, on all ranks, and beside other jobs that need the same."""

import contextlib
import fcntl
import json
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sslrun.errors import UserError
from sslrun.runtime import comm
from sslrun.runtime.atomic_files import free_bytes, write_atomically
from sslrun.runtime.rank_sync import Advance
from sslrun.teacher.cache import CacheFiles, Chunk, description
from sslrun.teacher.encoder import Group, TeacherEncoder

_WAIT_S = 0.5
"""A job looks this often whether another has finished the files that it was computing."""


def missing_chunks(files: CacheFiles, encoder: TeacherEncoder, advance: Advance) -> list[Chunk]:
    """Return the chunks that have no whole file, or one that lacks an image which is readable by now."""
    chunks = list(files)
    missing = []
    gaps = []
    for place in range(comm.rank(), len(chunks), comm.world_size()):
        boxes = files.boxes(chunks[place])
        if boxes is None:
            missing.append(place)
        elif np.isnan(boxes).any():
            gaps.append((place, chunks[place].group.indices[np.isnan(boxes[:, 0])].tolist()))
    gaps = sorted(comm.gather_items(gaps))
    groups = [Group(0, np.array(indices)) for _, indices in gaps]
    for number, readable in encoder.own_batches(files.source, groups, advance):
        if len(readable):
            missing.append(gaps[number][0])
    return [chunks[place] for place in sorted(comm.gather_items(missing))]


def needed_bytes(files: CacheFiles, chunks: Sequence[Chunk]) -> int:
    return sum(files.format.file_bytes(len(chunk.group.indices)) for chunk in chunks)


def lack_of_room(folder: Path, needed: int) -> str | None:
    """Return the error's message, if the folder's disk has no room for this many bytes."""
    free = free_bytes(folder)
    if needed <= free:
        return None
    return (
        f"The teacher's cache needs {needed / 2**20:,.0f} MiB more, and {str(folder.parent)!r} has "
        f"{free / 2**20:,.0f} MiB free.\n"
        "Choose another teacher.cache_dir, fewer teacher.cache_views, a smaller teacher.size or loss.patch_weight=0."
    )


def prepare_folder(folder: Path, encoder: TeacherEncoder, needed: int) -> None:
    """Make the folder, clear away what killed jobs have left, and refuse a disk without room."""
    with _blaming_the_folder(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for partial in folder.glob(".*-*.*"):
            with _claimed(folder / partial.stem.removeprefix(".")) as is_abandoned:
                if is_abandoned:
                    partial.unlink(missing_ok=True)
        problem = lack_of_room(folder, needed)
        if problem:
            raise UserError(problem)
        about = description(encoder) | {"weights": encoder.spec.model.weights}
        write_atomically(folder / "about.json", json.dumps(about, indent=1))


def build(files: CacheFiles, chunks: list[Chunk], encoder: TeacherEncoder, advance: Advance) -> None:
    """Write these chunks' files. A file appears whole or not at all, so a later job goes on where this one stops."""
    encoder.load()
    total = len(chunks)
    while chunks:
        done = total - len(chunks)
        left_to_others = _build_unclaimed(files, chunks, encoder, _scaled(advance, done / total))
        chunks = [chunks[place] for place in sorted(comm.gather_items(left_to_others))]
        if chunks:
            time.sleep(_WAIT_S)


def _scaled(advance: Advance, done: float) -> Advance:
    return lambda share: advance(done + share * (1 - done))


def _build_unclaimed(files: CacheFiles, chunks: list[Chunk], encoder: TeacherEncoder, advance: Advance) -> list[int]:
    """Write this rank's share of the files, and return the places of those on which another job is working."""
    left_to_others = []
    for place, batch in encoder.own_batches(files.source, [chunk.group for chunk in chunks], advance):
        path, group = chunks[place]
        with _blaming_the_folder(path.parent), _claimed(path) as is_ours:
            if not is_ours:
                left_to_others.append(place)
            elif not _holds(files, chunks[place], batch.indices):
                encoded = encoder.encode(batch, files.source, with_patches=files.format.map_shape is not None)
                files.format.write(path, group.indices, encoded)
    return left_to_others


def _holds(files: CacheFiles, chunk: Chunk, indices: np.ndarray) -> bool:
    boxes = files.boxes(chunk)
    return boxes is not None and not np.isnan(boxes[np.searchsorted(chunk.group.indices, indices)]).any()


@contextlib.contextmanager
def _claimed(path: Path) -> Iterator[bool]:
    """Try to lock a chunk, which is one byte of the folder's lock file. The kernel frees it if this process dies."""
    with open(path.parent / ".lock", "a") as file:
        is_ours = True
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(path.name.encode()))
        except (BlockingIOError, PermissionError):
            is_ours = False
        except OSError:  # Without locks, two jobs may compute the same file, which only costs time.
            pass
        yield is_ours


@contextlib.contextmanager
def _blaming_the_folder(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write the teacher's cache in {str(folder)!r}: {error.strerror}.\n"
            "Make room there or choose another teacher.cache_dir. The files that are done will be used."
        ) from None
