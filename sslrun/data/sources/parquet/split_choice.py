"""Chooses the Parquet files, or the rows, that make up a split."""

import os
import shlex

from sslrun.data.index import paths
from sslrun.data.index.place import Place
from sslrun.data.sources.archive_files import files_by_split, is_optional, keys_for_splits, usual_name, usual_splits
from sslrun.errors import UserError, not_an_option

_MOST_SPLITS = 20
"""So many of a column's values are kept for messages."""


def files_of_split(root: str, names: list[str], place: Place) -> list[str]:
    """Return the files that hold the wanted split, which are none if it is optional and absent."""
    groups = files_by_split(names)
    splits = [split for split in groups if split is not None]
    if place.config.split is not None:
        in_its_folder = [name for name in names if f"/{place.config.split}/" in f"/{name.removesuffix('.parquet')}/"]
        chosen = groups.get(usual_name(place.config.split)) or in_its_folder
        if not chosen:
            raise not_an_option(place.key_for("split"), place.config.split, splits or ["null"])
    elif len(groups) == 1:
        chosen = [] if is_optional(place) else names
    else:
        chosen = next((groups[split] for split in usual_splits(place) if split in groups), [])
        if not chosen and not is_optional(place):
            choices = keys_for_splits(place, splits)
            raise UserError(f"{place.key}: {root!r} has no split `{usual_splits(place)[0]}`.\nAdd {choices}.")
    _require_one_subset(root, chosen, place.key)
    return chosen


def _require_one_subset(root: str, names: list[str], key: str) -> None:
    """A repository on the hub may have several subsets, such as the same images at two sizes, each with its splits."""
    subsets = sorted(set(map(_subset_of, names)))
    if len(subsets) > 1:
        choices = "".join(f"\n  {key}={shlex.quote(os.path.join(root, subset))}" for subset in subsets[:10])
        raise UserError(f"{key}: {root!r} holds {len(subsets)} subsets, each with splits. Choose one:{choices}")


def _subset_of(name: str) -> str:
    """Return the folder that holds a file's splits, or the empty text if the file is of no split."""
    parts = name.split("/")
    depth = next((depth for depth, part in enumerate(parts) if paths.split_of(part)), 0)
    return "/".join(parts[:depth])


class RowsOfSplit:
    """Chooses rows by a column of splits, for files whose names tell no splits apart."""

    def __init__(self, place: Place, chooses: bool) -> None:
        """Unless it `chooses`, it admits all rows and only notes their splits."""
        self._place = place
        self.column = split_column(place)
        self._wanted = usual_name(str(place.config.split)) if chooses else None
        self._seen: dict[str, None] = {}

    def admits(self, cell: object) -> bool:
        is_wanted = self._wanted == usual_name(str(cell))
        if is_wanted or (cell is not None and len(self._seen) < _MOST_SPLITS):
            self._seen[str(cell)] = None
        return is_wanted or self._wanted is None

    def require_found(self) -> None:
        if self._wanted is not None and self._wanted not in map(usual_name, self._seen):
            raise not_an_option(self._place.key_for("split"), self._place.config.split, self._seen or ["null"])

    def warnings(self) -> list[str]:
        if self._wanted is not None or len(set(map(paths.split_of, self._seen)) - {None}) < 2:
            return []
        train, val = paths.train_and_val(list(self._seen))
        keys = f"data.val_split={shlex.quote(val)}"
        if not self._place.is_validation:
            keys = f"data.split={shlex.quote(train)} {keys}"
        return [
            f"{self._place.key}: the column `{self.column}` names several splits, and all are read as one set. "
            f"To keep them apart, type: {keys}"
        ]


def split_column(place: Place) -> str:
    return place.config.split_column or "split"
