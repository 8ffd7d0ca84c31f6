"""Indexes a folder of images: flat, nested, or with one subfolder a class."""

import functools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from sslrun.data.index import paths
from sslrun.data.index.exclusion import Exclusion, pattern_for
from sslrun.data.index.index import Index
from sslrun.data.index.labels import canonical
from sslrun.data.index.layout import index_by_folders
from sslrun.data.index.own_output import is_part_of_a_pack, own_entries
from sslrun.data.index.place import Place
from sslrun.data.index.sieve import Sieve
from sslrun.errors import UserError

MOST_LEVELS = 100
MOST_VISITS = 100
"""Symbolic links may lead to one folder this often. Links to folders of links can multiply without end."""

_SOURCE_OF_ENDING = {".tar": "shards", ".zip": "zip", ".parquet": "parquet"}


def index_folder(place: Place, watched: list[str]) -> Index:
    """Return the index of the images below a folder. `watched` gains the paths whose change would outdate it."""
    root = place.path
    cure = "Give a folder of images, or use data=filelist for a list, or data=shards, data=zip or data=parquet."
    paths.require_folder(root, place.key, cure)

    exclusion = Exclusion(place.config.exclude)

    def images(sieve: Sieve) -> Iterator[str]:
        for name in walk(root, watched, exclusion):
            if sieve.admits(name, functools.partial(paths.start_of, f"{root}/{name}")):
                yield name

    sieve = Sieve()
    index = index_by_folders(images(sieve), place, is_folder=True)
    if sieve.has_missed_the_images:
        sieve = Sieve(arrays=True)
        index = index_by_folders(images(sieve), place, is_folder=True)
    index.warnings = sieve.warnings(place.key) + index.warnings
    if not len(index.labels):
        raise UserError("\n".join([f"{place.key}: {root!r} holds no images.", *index.warnings, *_cures(place, index)]))
    return index


def _cures(place: Place, index: Index) -> list[str]:
    """Return the lines that say what to do about a folder without images."""
    train = os.path.join(place.path, "train")
    for folder in (place.path, train):
        if os.path.isdir(folder) and is_part_of_a_pack(os.listdir(folder)):
            return ["For a pack, type: data=packed"]
    endings = {os.path.splitext(name)[1].lower() for name in walk(place.path, [], Exclusion(place.config.exclude))}
    for ending, source in _SOURCE_OF_ENDING.items():
        if ending in endings and not place.is_validation:
            return [f"For its {ending} files, type: data={source}"]
    if place.config.exclude:
        return [f"data.exclude={place.config.exclude} may leave out too much."]
    if index.warnings:
        return []
    return [f"Looked for {' '.join(sorted(paths.EXTENSIONS))}."]


def walk(root: str, watched: list[str], exclusion: Exclusion | None = None) -> Iterator[str]:
    """Yield the files below a folder in the order of their paths, except hidden ones and sslrun's own."""
    return _Walk(root, watched, exclusion).files("", [os.path.realpath(root)])


class _Walk:
    def __init__(self, root: str, watched: list[str], exclusion: Exclusion | None) -> None:
        self._root = root
        self._watched = watched
        self._exclusion = exclusion
        self._visits: Counter[str] = Counter()

    def files(self, prefix: str, trail: list[str]) -> Iterator[str]:
        """Yield the files below `prefix`. `trail` has the real path of each folder from the root to that one."""
        if len(trail) > MOST_LEVELS + 1:
            start = "/".join(prefix.split("/")[:3])
            raise UserError(
                f"The folders in {os.path.join(self._root, start)!r} are nested more than {MOST_LEVELS} deep.\n"
                + self._cure(pattern_for(start))
            )
        names, links = self._entries(prefix)
        for name in names:
            if self._exclusion and self._exclusion.matches(prefix + name):
                continue
            if not name.endswith("/"):
                yield prefix + name
                continue
            real = os.path.join(trail[-1], name[:-1])
            if name in links:
                real = os.path.realpath(real)
                # It leads back up, perhaps to above the root, where the validation images may be.
                if any(PurePath(ancestor).is_relative_to(real) for ancestor in trail):
                    continue
                self._count_visit(real)
            yield from self.files(prefix + name, [*trail, real])

    def _entries(self, prefix: str) -> tuple[list[str], set[str]]:
        """Return a folder's sorted entries, with a slash after each subfolder, and the subfolders that are links."""
        folder = os.path.join(self._root, prefix[:-1]) if prefix else self._root
        self._watched.append(folder)
        is_folder = {}
        links = set()
        with os.scandir(folder) as scan:
            for entry in scan:
                if paths.is_hidden(entry.name) or entry.name == "lost+found":
                    continue
                if entry.is_symlink():
                    # A broken link to an image counts as one, and is reported when it is read.
                    is_folder[entry.name] = os.path.isdir(entry.path)
                    if is_folder[entry.name]:
                        links.add(f"{entry.name}/")
                    if not paths.named_as_image(entry.name):  # It may come to lead to a folder.
                        self._watched.append(entry.path)
                elif entry.is_dir() or entry.is_file():
                    is_folder[entry.name] = entry.is_dir()
        if prefix and is_part_of_a_pack(is_folder):
            return [], set()
        own = own_entries(folder, is_folder)
        names = [name + "/" * is_folder[name] for name in is_folder if name not in own]
        return sorted(sorted(names), key=canonical), links

    def _count_visit(self, real: str) -> None:
        self._visits[real] += 1
        if self._visits[real] > MOST_VISITS:
            raise UserError(
                f"Symbolic links below {self._root!r} lead to {real!r} more than {MOST_VISITS} times.\n"
                + self._cure("PATTERN")
            )

    def _cure(self, pattern: str) -> str:
        if self._exclusion is None:
            return "Remove them."
        return f"Remove them, or leave them out with data.exclude={pattern}."
