"""Finds each image's mask in a folder, by the image's relative path without its extension."""

import os
import re
from pathlib import PurePath

from sslrun.data.index import paths
from sslrun.data.index.labels import canonical
from sslrun.data.source import Source
from sslrun.data.sources.folder import walk
from sslrun.errors import UserError

_IMAGES_TRIED = 256
_EXAMPLES = 3


class MaskFolder:
    def __init__(self, root: str, key: str) -> None:
        """List the masks below `root`. `key` names the folder in messages."""
        paths.require_folder(root, key, "Give a folder of masks.")
        self.root = root
        self.key = key
        self._files: dict[str, list[str]] = {}
        try:
            for name in filter(paths.named_as_plain_image, walk(root, [])):
                self._files.setdefault(_stem(name), []).append(os.path.join(root, name))
        except OSError as error:
            raise UserError(f"{key}: cannot read {error.filename!r}: {error.strerror}.") from None
        if not self._files:
            raise UserError(f"{key}: {root!r} holds no masks.\nGive a folder with a PNG for each image.")

    def all_masks(self) -> list[str]:
        return [path for files in self._files.values() for path in files]

    def masks_of(self, source: Source, required: bool) -> dict[int, str]:
        """Return the path of each image's mask, by index. Unless masks are `required`, an image may have none."""
        names = [source.name(index) for index in range(len(source))]
        self._require_apart_from(names)
        start = self._start_of_relative_paths(names, source.spread_indices(_IMAGES_TRIED))
        found = {}
        missing = []
        for index, name in enumerate(names):
            stem = _stem(name[start:])
            if stem in self._files:
                found[index] = self._only_mask(stem)
            else:
                missing.append(name)
        if not found or (missing and required):
            raise self._missing(missing, len(names), start)
        return found

    def _require_apart_from(self, names: list[str]) -> None:
        both = set(names).intersection(self.all_masks())
        if both:
            raise UserError(
                f"{min(both)!r} is among the images, and also among the masks of {self.key}.\n"
                "Keep images and masks in folders of their own, and name the one with the images alone."
            )

    def _start_of_relative_paths(self, names: list[str], tried: list[int]) -> int:
        """Return how many characters of the images' names spell the folder that corresponds to that of the masks.

        A list or a tar file has no such folder by itself. So of the folders that hold all images, the one is taken
        under which most have a mask, and among equals the outermost.
        """
        first = min(names)
        last = max(names)  # What these two begin with, all do.
        starts = [0] + [slash.end() for slash in re.finditer("/", first) if last.startswith(first[: slash.end()])]
        for indices in (tried, range(len(names))):  # The sample may miss the few images that have a mask.
            matches = [sum(_stem(names[index][start:]) in self._files for index in indices) for start in starts]
            if any(matches):
                return starts[matches.index(max(matches))]
        return starts[-1]

    def _only_mask(self, stem: str) -> str:
        files = self._files[stem]
        if len(files) > 1:
            raise UserError(f"{self.key}: {files[0]!r} and {files[1]!r} are masks of the same image.\nRemove one.")
        return files[0]

    def _missing(self, missing: list[str], images: int, start: int) -> UserError:
        lines = [f"{self.key} has no mask for {len(missing):,} of the {images:,} images:"]
        for name in missing[:_EXAMPLES]:
            wanted = os.path.join(self.root, f"{_stem(name[start:])}.png")
            lines.append(f"  {name!r} needs {wanted!r}")
        if len(missing) == images:
            example = PurePath(self.all_masks()[0]).relative_to(self.root)
            lines.append(f"Its masks are named like {str(example)!r}. Give each its image's relative path and name.")
        else:
            lines.append("Add the masks, or score only the images that have one, with data.require_masks=false.")
        return UserError("\n".join(lines))


def _stem(name: str) -> str:
    if paths.lacks_extension(name):
        return canonical(name)
    return canonical(os.path.splitext(name)[0])
