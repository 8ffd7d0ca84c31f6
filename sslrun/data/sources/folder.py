"""Indexes a folder of images: flat, nested, or with one subfolder a class."""

import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from sslrun.data.index import paths
from sslrun.data.index.index import Index, Names
from sslrun.data.index.labels import Labels, canonical
from sslrun.data.index.sieve import Sieve
from sslrun.errors import UserError


def index_folder(root: str, key: str, min_classes: int, watched: list[str]) -> Index:
    """Return the index of the images below `root`.

    `key` names the folder in messages. `watched` gains the paths whose change would outdate the index.
    """
    paths.require_folder(root, key, "Give a folder of images, or use data=filelist for a list or data=shards for tars.")

    def images(sieve: Sieve) -> Iterator[str]:
        for name in walk(root, watched):
            if sieve.admits(name, functools.partial(paths.start_of, f"{root}/{name}")):
                yield name

    sieve = Sieve()
    index = index_by_top_folder(images(sieve), min_classes)
    if sieve.has_missed_the_images:
        sieve = Sieve(arrays=True)
        index = index_by_top_folder(images(sieve), min_classes)
    index.warnings = sieve.warnings(key)
    if not len(index.labels):
        looked_for = f"Looked for {' '.join(sorted(paths.EXTENSIONS))}."
        if any(name.endswith(".tar") for name in walk(root, [])):
            looked_for += " For its tar files, use data=packed or data=shards."
        raise UserError("\n".join([f"{key}: {root!r} holds no images.", *(index.warnings or [looked_for])]))
    return index


def index_by_top_folder(names: Iterable[str], min_classes: int) -> Index:
    """Return an index in which each image's class is its top-level folder, given at least `min_classes` of them."""
    labels = Labels()

    def labelled() -> Iterator[str]:
        for name in names:
            labels.add(name[: max(0, name.find("/"))])
            yield name

    return Index.of(Names.of(labelled()), labels.by_name(min_classes))


def walk(folder: str, watched: list[str], prefix: str = "", ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the visible files below a folder, in the order of their paths."""
    real = os.path.realpath(folder)
    # A symbolic link that leads back up, perhaps to above the root, where the validation images may be.
    if any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):
        return
    watched.append(folder)
    names = []
    with os.scandir(folder) as scan:
        for entry in scan:
            if paths.is_hidden(entry.name) or entry.name == "lost+found":
                continue
            if entry.is_symlink():
                # A broken link to an image counts as one, and is reported when it is read.
                names.append(entry.name + "/" * os.path.isdir(entry.path))
                if not paths.named_as_image(entry.name):  # It may come to lead to a folder.
                    watched.append(entry.path)
            elif entry.is_dir() or entry.is_file():
                names.append(entry.name + "/" * entry.is_dir())
    for name in sorted(sorted(names), key=canonical):
        if name.endswith("/"):
            yield from walk(os.path.join(folder, name[:-1]), watched, prefix + name, ancestors | {real})
        else:
            yield prefix + name
