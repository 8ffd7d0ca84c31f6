"""Finds the zip or Parquet files that a path names, and those among them that make up a split."""

import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterable

import numpy as np

from sslrun.data.index import paths
from sslrun.data.index.index import Index, Names
from sslrun.data.index.place import Place
from sslrun.data.sources.folder import walk
from sslrun.data.sources.shards import find_shards
from sslrun.errors import UserError

EXTENSION_OF_KIND = {"parquet": ".parquet", "zip": ".zip"}

_NAMES_JUDGED = 64
_CHOICES_SHOWN = 8
_NUMBERED_BY_THE_HUB = re.compile(r"(.+?)-\d{5}-of-\d{5}")


def is_optional(place: Place) -> bool:
    """The validation images that come with the training images need not exist, unless their split is named."""
    return place.is_validation and place.key == "data.path" and place.config.split is None


def usual_splits(place: Place) -> tuple[str, ...]:
    """Return the splits that serve if none is named, the best first."""
    return ("val", "test") if place.is_validation else ("train",)


def keys_for_splits(place: Place, splits: Iterable[str]) -> str:
    return " or ".join(place.keys(split=split) for split in itertools.islice(splits, _CHOICES_SHOWN))


def no_images() -> Index:
    """Return the index of an optional split that is absent."""
    return Index(Names.of([]), np.empty(0, np.int64), [])


def kind_of_archives(path: str) -> str | None:
    """Return `parquet` or `zip` if a file, a pattern or a folder names mainly such files."""
    names: Iterable[str] = [path]
    if os.path.isdir(path):
        names = walk(path, [])
    elif not os.path.exists(path):
        names = itertools.chain([path], glob.iglob(path))
    try:
        first = list(itertools.islice(names, _NAMES_JUDGED))
    except OSError:  # Whoever reads the folder reports that.
        return None
    others = 0
    if os.path.isdir(path):
        others = sum(paths.named_as_image(name) or paths.named_as_tar(name) for name in first)
        others += sum(paths.lacks_extension(name) and paths.starts_as_image(f"{path}/{name}") for name in first)
    counts = {kind: sum(name.lower().endswith(ending) for name in first) for kind, ending in EXTENSION_OF_KIND.items()}
    kind = max(counts, key=counts.__getitem__)
    return kind if counts[kind] > others else None


def find_archives(path: str, key: str, kind: str) -> list[str]:
    """Return the files' names relative to `shards_root`. `path` is a file, a folder of them, or a pattern."""
    if not os.path.isdir(path):
        if not os.path.exists(path) and not re.search(r"[*?[{]", path):
            raise paths.missing(path, key, "the file")
        return find_shards(path, key)
    extension = EXTENSION_OF_KIND[kind]
    names = [name for name in walk(path, []) if name.lower().endswith(extension)]
    if not names:
        raise UserError(f"{key}: {path!r} holds no {extension} files.\nFor loose images, use data=folder.")
    return names


def files_by_split(names: list[str]) -> dict[str | None, list[str]]:
    """Group files by the split that their paths name, which is None for those that name none."""
    groups: dict[str | None, list[str]] = {}
    for name in names:
        groups.setdefault(_split_of_file(name), []).append(name)
    return groups


def usual_name(split: str) -> str:
    """Return `val` for `Validation`, and so on. A split with a name of its own keeps it."""
    return paths.SPLIT_OF_WORD.get(split.lower(), split)


def _split_of_file(name: str) -> str | None:
    # On the hub, all that precedes the numbers is the split, so `train_extra` is not `train`.
    numbered = _NUMBERED_BY_THE_HUB.match(posixpath.basename(name))
    if numbered and numbered[1] not in ("data", "part"):
        return usual_name(numbered[1])
    return paths.split_of(name)
