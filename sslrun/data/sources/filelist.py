"""Indexes a list of image files: text, a table, or VISSL's .npy pair."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from sslrun.data.config import DataConfig
from sslrun.data.index import paths
from sslrun.data.index.index import Index, Names
from sslrun.data.index.labels import Labels, doubts_about
from sslrun.data.sources.csv_list import Table
from sslrun.errors import UserError

_DRIVE = re.compile(r"[A-Za-z]:/")
_NPY_CHUNK = 2**16


def list_root(path: str, config: DataConfig) -> str:
    return config.root or os.path.dirname(path)


def index_list(path: str, labels_path: str | None, key: str, config: DataConfig, watched: list[str]) -> Index:
    paths.require_file(path, key, "Give a list of images, or use data=folder.")
    if config.root:
        paths.require_folder(config.root, "data.root")
    watched.append(path)
    finder = _Finder(list_root(path, config), key, root_given=config.root is not None)
    warnings: list[str] = []
    with open(path, "rb") as file:
        start = file.read(6)
    if start == b"\x93NUMPY":
        if labels_path is None and path.endswith("_images.npy"):  # As VISSL's scripts name a pair.
            sibling = path.removesuffix("images.npy") + "labels.npy"
            watched.append(sibling)
            if os.path.exists(sibling):
                labels_path = sibling
        if labels_path:
            watched.append(labels_path)
        rows = _npy_rows(path, labels_path, key, finder)
    elif start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")) or paths.starts_as_image(path):
        raise UserError(f"{key}: {path!r} is not a text file.\nSave the list as CSV, or as one path a line.")
    elif labels_path:
        raise UserError(f"{key}: a file of labels goes only with a .npy list.\nPut the labels in a column of {path!r}.")
    else:
        table = Table(path, key, config.encoding, config.label_column, finder.resolve)
        finder.settle(table.first_paths())
        rows = table.rows()
        warnings = table.warnings
    labels = Labels()

    def names() -> Iterator[str]:
        for name, label in rows:
            labels.add(label)
            yield finder.name(name)

    index = Index.of(Names.of(names()), labels.by_value())
    index.warnings = finder.warnings + warnings + doubts_about(index.classes, key)
    if len(index.labels) > 20 and len(np.unique(index.labels)) == len(index.labels):
        index.warnings.append(
            f"{key}: no two images share a label, so these may be row numbers. data.label_column chooses, or is none."
        )
    return index


class _Finder:
    """Maps paths as a list spells them to the files on this machine."""

    def __init__(self, root: str, key: str, root_given: bool) -> None:
        self._root = root
        self._key = key
        self._root_given = root_given
        self._prefix = ""
        self.warnings: list[str] = []

    def name(self, written: str) -> str:
        name = written.replace("\\", "/").removeprefix(self._prefix).removeprefix("./")
        if name.startswith("~/"):
            return os.path.expanduser(name)
        if name.isascii():
            return name
        # A list and a file system may spell an accent differently.
        spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        forms = list(dict.fromkeys(map(paths.for_the_system, spellings)))
        if len(forms) == 1:
            return forms[0]
        return next(filter(self._exists, forms), forms[0])

    def resolve(self, written: str) -> str | None:
        """Return the file's path, or None if there is no such file."""
        name = self.name(written)
        name = name.removeprefix(self._foreign_prefix(name))
        if not self._exists(name):
            return None
        return os.path.join(self._root, name)

    def settle(self, first: list[str]) -> None:
        """Learn which start of the paths `data.root` stands for, or refuse a list whose first files are all missing."""
        names = [self.name(written) for written in first]
        if any(map(self._exists, names)):
            return
        prefixes = list(filter(None, map(self._foreign_prefix, names)))
        if prefixes:
            self._prefix = min(prefixes, key=len)
            self.warnings.append(f"{self._key}: reading the list's {self._prefix!r} as {self._root!r}.")
            return
        if not names:
            raise UserError(f"{self._key}: the list names no images.\nGive one path a row, with its extension.")
        looked_for = names[0]
        if not _DRIVE.match(looked_for):
            looked_for = os.path.join(self._root, looked_for)
        raise UserError(
            f"{self._key}: none of the list's first {len(names)} files exists, such as {looked_for!r}.\n"
            "Set data.root to the folder at which its paths start."
        )

    def _foreign_prefix(self, name: str) -> str:
        """Return the shortest start of another machine's absolute path that the root can stand for."""
        if (_DRIVE.match(name) or (self._root_given and name.startswith("/"))) and not self._exists(name):
            for slash in re.finditer("/+", name):
                if self._exists(name[slash.end() :]):
                    return name[: slash.end()]
        return ""

    def _exists(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self._root, name))


def _npy_rows(path: str, labels_path: str | None, key: str, finder: _Finder) -> Iterable[tuple[str, str]]:
    names = _column(path, key)
    if names.dtype.kind not in "US":
        raise UserError(f"{key}: {path!r} holds {names.dtype} numbers, and not paths.")
    finder.settle(list(_texts(names[:100])))
    if labels_path is None:
        return ((name, "") for name in _texts(names))
    paths.require_file(labels_path, f"the labels of {key}", "Give a .npy file.")
    labels = _column(labels_path, f"the labels of {key}")
    if len(labels) != len(names):
        raise UserError(f"{key}: {path!r} has {len(names):,} paths, and {labels_path!r} has {len(labels):,} labels.")
    return zip(_texts(names), _texts(labels), strict=True)


def _column(path: str, key: str) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(
            f"{key}: {path!r} is not a plain .npy array: {str(error).rstrip('.')}.\n"
            "Save it with np.save(path, np.array(values, dtype=str))."
        ) from None
    if array.ndim == 0 or array.size != len(array):
        raise UserError(f"{key}: {path!r} has the shape {array.shape}.\nGive one value for each image.")
    return array.reshape(-1)


def _texts(array: np.ndarray) -> Iterator[str]:
    for start in range(0, len(array), _NPY_CHUNK):
        yield from map(os.fsdecode if array.dtype.kind == "S" else str, array[start : start + _NPY_CHUNK].tolist())
