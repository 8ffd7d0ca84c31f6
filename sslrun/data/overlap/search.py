"""Searches two sources for the same images, from the cheapest test to the costliest, and caches what it finds."""

import contextlib
import hashlib
import io
import json
import os
import zipfile

import numpy as np

from sslrun._version import __version__
from sslrun.data.fingerprint import fingerprint
from sslrun.data.index import cache
from sslrun.data.index.indexed_source import FileSource
from sslrun.data.overlap.by_bytes import same_bytes
from sslrun.data.overlap.by_origin import Paths, same_items, same_names, same_paths
from sslrun.data.overlap.by_pixels import same_pixels
from sslrun.data.overlap.matches import Keyed, Matches
from sslrun.data.source import Source
from sslrun.runtime import comm
from sslrun.runtime.atomic_files import user_cache_folder, write_atomically


def find_overlap(train: Source, val: Source, trust_cache: bool = True) -> Matches:
    """Return the images that both sources hold. Rank 0 searches, and all ranks call this together."""
    return _from_bytes(comm.from_first_rank(lambda: _cached_search(train, val, trust_cache)))


def _search(train: Source, val: Source) -> Matches:
    found = same_items(train, val)
    train_paths = Paths.of(train)
    val_paths = Paths.of(val)
    if train_paths and val_paths and len(_undecided(train, found)):
        namesakes = same_names(train_paths, val_paths)
        found = Matches.joined([found, same_paths(train_paths, val_paths, namesakes)])
        if len(_undecided(train, found)):
            found = Matches.joined([found, same_bytes(train_paths, val_paths, _undecided(train, found), namesakes)])
    if not len(_undecided(train, found)):
        return found
    both_are_files = bool(train_paths and val_paths)
    return Matches.joined([found, same_pixels(train, val, _undecided(train, found), both_are_files)])


def _undecided(train: Source, found: Matches) -> np.ndarray:
    return np.delete(np.arange(len(train)), found.train.indices)


def _cached_search(train: Source, val: Source, trust_cache: bool) -> bytes:
    """Search, unless two large sources have been compared before, with the same lists and the same sampled files."""
    if not (isinstance(train, FileSource) and isinstance(val, FileSource)) or len(train) < cache.MIN_IMAGES:
        return _to_bytes(_search(train, val))
    identity = json.dumps([__version__, _identity(train), _identity(val)])
    entry = user_cache_folder("overlap") / hashlib.sha256(identity.encode()).hexdigest()[:32]
    if trust_cache:
        with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return _to_bytes(_from_bytes(entry.read_bytes()))
    content = _to_bytes(_search(train, val))
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(entry, content)
    return content


def _identity(source: FileSource) -> list[object]:
    digest = hashlib.sha256(source.index.names.blocks.tobytes())
    digest.update(np.ascontiguousarray(source.index.members).data)
    return [os.path.realpath(source.root), digest.hexdigest(), fingerprint(source)]


def _to_bytes(matches: Matches) -> bytes:
    file = io.BytesIO()
    np.savez(file, train=np.stack(matches.train), val=np.stack(matches.val))
    return file.getvalue()


def _from_bytes(content: bytes) -> Matches:
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return Matches(Keyed(*arrays["train"]), Keyed(*arrays["val"]))
