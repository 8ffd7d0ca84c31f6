"""A folder of images: flat, nested, or with one subfolder a class."""

import os
import unicodedata
from collections.abc import Iterator

import numpy as np

from sslrun.data.decode import EXTENSIONS, ImageFile
from sslrun.data.source import NO_LABEL, Picture, Source
from sslrun.errors import UserError, did_you_mean


class FolderSource(Source):
    """An image's class is the top-level subfolder that holds it, given at least `min_classes` of them."""

    def __init__(self, root: str, listing: bytes, min_classes: int = 2) -> None:
        self.root = root
        # One string and offsets: a list of paths would be copied into each worker as its counts change.
        self.listing = listing
        self._ends = np.flatnonzero(np.frombuffer(listing, np.uint8) == 0)
        folders = [_top_folder(name) for name in listing.split(b"\0")[:-1]]
        names = {folder: _canonical(os.fsdecode(folder)) for folder in set(folders) if folder}
        classes = sorted(set(names.values())) if len(names) >= min_classes else []
        numbers = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers.get(names.get(folder, ""), NO_LABEL) for folder in folders], np.int64)
        super().__init__(labels, classes)

    def name(self, index: int) -> str:
        start = self._ends[index - 1] + 1 if index else 0
        return os.path.join(self.root, os.fsdecode(self.listing[start : self._ends[index]]))

    def open(self, index: int) -> Picture:
        return ImageFile(self.name(index))

    def content(self, index: int) -> bytes:
        return ImageFile(self.name(index)).content


def list_images(root: str, key: str) -> bytes:
    """The images' paths below `root`, sorted, each ended by a zero byte. `key` names the folder in errors."""
    require_folder(root, key)
    try:
        names = sorted(_walk(root, "", frozenset()), key=_canonical)
    except OSError as error:
        raise UserError(f"{key}: cannot list {error.filename!r}: {error.strerror}.") from None
    if not names:
        raise UserError(f"{key}: {root!r} holds no images.\nLooked for {' '.join(sorted(EXTENSIONS))}.")
    return os.fsencode("\0".join(names) + "\0")


def require_folder(root: str, key: str) -> None:
    if os.path.isdir(root):
        return
    if os.path.exists(root):
        raise UserError(f"{key}: {root!r} is a file. Give a folder of images; unpack an archive first.")
    parent, name = os.path.split(root)
    siblings = os.listdir(parent) if os.path.isdir(parent) and os.access(parent, os.R_OK) else []
    raise UserError(f"{key}: the folder {root!r} does not exist.{did_you_mean(name, siblings)}")


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A symbolic link that leads back up.
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    for entry in entries:
        if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
        elif os.path.splitext(entry.name)[1].lower() in EXTENSIONS:
            yield prefix + entry.name


def _top_folder(name: bytes) -> bytes:
    folder, slash, _ = name.partition(b"/")
    return folder if slash else b""


def _canonical(name: str) -> str:
    # macOS may store an accent as a separate character.
    return unicodedata.normalize("NFC", name)
