"""Maps paths as a list spells them to the files on this machine."""

import contextlib
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator

from sslrun.data.index import paths
from sslrun.data.index.place import Place
from sslrun.errors import UserError

LONGEST_PATH = 4096

_DRIVE = re.compile(r"[A-Za-z]:/")
_USUAL_EXTENSIONS = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".tif", ".tiff", ".dcm")
_ALL_EXTENSIONS = tuple(dict.fromkeys([*_USUAL_EXTENSIONS, *paths.EXTENSIONS, *map(str.upper, paths.EXTENSIONS)]))
_SEARCH_DEPTH = 4
_SEARCHED_FOLDERS = 200
_SEARCHED_ENTRIES = 1000
_SEARCHED_CELLS = 12


class Finder:
    def __init__(self, place: Place) -> None:
        self._place = place
        self.root = place.config.root or os.path.dirname(place.path)
        self._prefix = ""
        self.extension: str | None = None
        """If the list leaves off the extensions, this is the one that is tried first."""
        self.warnings: list[str] = []

    def name(self, written: str) -> str:
        """Return the path from the root to the file, which need not exist. `written` must pass `is_path`."""
        name = self._spelt(written)
        if self.extension is None or paths.named_as_image(name):
            return name
        # The usual extension is nearly always right, so a row costs one look at the disk.
        candidates = (name + extension for extension in (self.extension, *_ALL_EXTENSIONS))
        return next(filter(self._exists, candidates), name + self.extension)

    def resolve(self, written: str) -> str | None:
        """Return the file's path, or None if there is no such file."""
        if not is_path(written):
            return None
        name = self._spelt(written)
        name = name.removeprefix(self._foreign_prefix(name))
        candidates = [name]
        if self.extension is not None and not paths.named_as_image(name):
            candidates = [name + extension for extension in (self.extension, *_USUAL_EXTENSIONS)]
        for candidate in candidates:
            if self._exists(candidate):
                return os.path.join(self.root, candidate)
        return None

    def learn_extension(self, cells: Iterable[str]) -> bool:
        """Return whether one of these cells names an image without its extension, and if so read all in that way."""
        for cell in filter(is_path, cells):
            name = self._spelt(cell)
            self.extension = next((ending for ending in _ALL_EXTENSIONS if self._exists(name + ending)), None)
            if self.extension:
                return True
        return False

    def settle(self, first: list[str], cells: Iterable[str] = ()) -> None:
        """Learn which start of the paths `data.root` stands for, or refuse a list whose first files are all missing.

        `first` are the first paths. If there are none, the `cells` of the first rows may be ids of files elsewhere.
        """
        names = [self.name(written) for written in first if is_path(written)]
        if any(map(self._exists, names)):
            return
        prefixes = list(filter(None, map(self._foreign_prefix, names)))
        if not prefixes:
            raise self._nothing_found(names, names or list(filter(is_path, cells)))
        self._prefix = min(prefixes, key=len)
        self.warnings.append(f"{self._place.key}: reading the list's {self._prefix!r} as {self.root!r}.")

    def _nothing_found(self, names: list[str], cells: list[str]) -> UserError:
        root_key = self._place.key_for("root")
        if names:
            looked_for = names[0]
            if not _DRIVE.match(looked_for):
                looked_for = os.path.join(self.root, looked_for)
            problem = f"none of the list's first {len(names)} files exists, such as {looked_for!r}"
            cure = f"Set {root_key} to the folder at which its paths start."
        else:
            problem = f"the list names no images in {self.root or '.'!r}, with or without their extension"
            cure = f"Give one path a row, and set {root_key} to the folder at which the paths start."
        folder = self._likely_root([self._spelt(cell) for cell in dict.fromkeys(cells)][:_SEARCHED_CELLS])
        if folder:
            cure = f"They seem to be in another folder. To read them there, type: {self._place.keys(root=folder)}"
        return UserError(f"{self._place.key}: {problem}.\n{cure}")

    def _likely_root(self, names: list[str]) -> str | None:
        """Return the folder near the list that has most of these files, and among equals one of the list's split."""
        folder = os.path.dirname(os.path.abspath(self._place.path))
        # Kaggle numbers the training and the test images alike, so the names alone may fit both folders.
        role = "val" if self._place.is_validation else "train"
        split = paths.split_of(os.path.basename(self._place.path)) or role
        nearby = itertools.chain(_folders_below(folder), _folders_below(os.path.dirname(folder), depth=1))
        scores = {}
        for root in nearby:
            found = sum(names_an_image_in(root, name) for name in names)
            if found:
                scores[root] = (found, paths.split_of(os.path.relpath(root, folder)) == split)
        return max(scores, key=scores.__getitem__, default=None)

    def _spelt(self, written: str) -> str:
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
        ending = "" if paths.named_as_image(name) else self.extension or ""
        return next((form for form in forms if self._exists(form + ending)), forms[0])

    def _foreign_prefix(self, name: str) -> str:
        """Return the shortest start of another machine's absolute path that the root can stand for."""
        may_be_foreign = _DRIVE.match(name) or (self._place.config.root is not None and name.startswith("/"))
        if may_be_foreign and not self._exists(name):
            for slash in re.finditer("/+", name):
                if self._exists(name[slash.end() :]):
                    return name[: slash.end()]
        return ""

    def _exists(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self.root, name))


def is_path(text: str) -> bool:
    """Return whether a file system could hold a file of this name."""
    if not 0 < len(text) <= LONGEST_PATH or "\0" in text:
        return False
    # Only the surrogates from DC80 to DCFF stand for bytes.
    return text.isascii() or not re.search("[\ud800-\udc7f\udd00-\udfff]", text)


def names_an_image_in(folder: str, name: str) -> bool:
    """Return whether the folder has an image of this name, perhaps with one of the usual extensions added."""
    endings = ("",) if paths.named_as_image(name) else _USUAL_EXTENSIONS
    return any(os.path.isfile(os.path.join(folder, name + ending)) for ending in endings)


def first_entries(folder: str) -> list[os.DirEntry[str]]:
    """Return the visible ones among a folder's first entries, sorted, or none if it cannot be read."""
    with contextlib.suppress(OSError), os.scandir(folder) as scan:
        entries = [entry for entry in itertools.islice(scan, _SEARCHED_ENTRIES) if not paths.is_hidden(entry.name)]
        return sorted(entries, key=lambda entry: entry.name)
    return []


def _folders_below(top: str, depth: int = _SEARCH_DEPTH) -> Iterator[str]:
    """Yield a folder and a limited number of those below it, level by level."""
    folders = [(top, 0)]
    for folder, level in folders:
        yield folder
        if level < depth and len(folders) < _SEARCHED_FOLDERS:
            subfolders = [entry.path for entry in first_entries(folder) if os.path.isdir(entry.path)]
            # Many subfolders are classes, which would use up the search.
            folders += [(subfolder, level + 1) for subfolder in subfolders[: _SEARCHED_FOLDERS // 10]]
