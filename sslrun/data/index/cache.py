"""Keeps the indexes of large sources between commands, for as long as what they were made from is unchanged."""

import contextlib
import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from sslrun._version import __version__
from sslrun.data.images.signatures import missing_extra
from sslrun.data.index.index import FORMAT, Index
from sslrun.data.index.paths import EXTENSIONS
from sslrun.runtime.atomic_files import user_cache_folder, write_atomically

MIN_IMAGES = 10_000
"""A smaller source is not cached, because listing it again is quick."""
MIN_BYTES = 2**28
"""But indexing Parquet files or archives takes the longer the larger they are, so from this size it is cached."""
SETTLED_S = 2
"""File times are coarse: what has only just changed may change again without a trace."""
_READING = 3
"""This rises whenever the same files come to give another index, so that no earlier reading is served."""

Builder = Callable[[list[str]], Index]
"""A builder returns an index, and adds to the list each file and folder that it relies on."""


def cached_index(identity: str, build: Builder, trust: bool = True) -> bytes:
    """Return an index as bytes, from the cache or else from `build`.

    `identity` holds all that `build` depends on besides the files. Without `trust` the entry is made anew.
    """
    # Which files count as images depends on the formats that this installation reads.
    formats = (EXTENSIONS, missing_extra("DICOM"), missing_extra("HEIC"))
    digest = hashlib.sha256(
        f"{__version__} {FORMAT} {_READING} {formats} {identity}".encode(errors="backslashreplace")
    ).hexdigest()
    entry = user_cache_folder("index") / digest[:32]
    if trust:
        cached = _load(entry)
        if cached:
            return cached
    start = time.time()
    watched: list[str] = []
    index = build(watched)
    content = index.to_bytes()
    # A cache that cannot be written only costs time.
    with contextlib.suppress(OSError):
        entry.unlink(missing_ok=True)
        if len(index.labels) >= MIN_IMAGES or sum(map(os.path.getsize, watched)) >= MIN_BYTES:
            state, changed = _state(watched)
            if changed < start - SETTLED_S:
                header = json.dumps({"watched": watched, "state": state, "crc": zlib.crc32(content)})
                entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                write_atomically(entry, header.encode() + b"\n" + content)
    return content


def _load(entry: Path) -> bytes | None:
    """Return the cached index, or None if it is missing, outdated or damaged."""
    with contextlib.suppress(OSError, ValueError, KeyError), open(entry, "rb") as file:
        header = json.loads(file.readline())
        state, _ = _state(header["watched"])
        if state != header["state"]:
            return None
        content = file.read()
        if zlib.crc32(content) == header["crc"]:
            return content
    return None


def _state(watched: list[str]) -> tuple[str, float]:
    """Return a digest of the paths' sizes and times, and when the last of them changed."""
    digest = hashlib.sha256()
    changed = 0.0
    for path in watched:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            # Copying programs restore the time of modification, but none can set back the time of change.
            digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
            changed = max(changed, status.st_ctime)
        digest.update(b";")
    return digest.hexdigest(), changed
