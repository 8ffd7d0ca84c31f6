"""Says where a set of images is read from, and spells the keys that a message suggests for it."""

import shlex
from typing import NamedTuple

from sslrun.data.config import DataConfig
from sslrun.data.index.exclusion import patterns_in

_KEYS_WITH_A_TWIN_FOR_VALIDATION = ("path", "root", "label_column", "split")


class Place(NamedTuple):
    path: str
    key: str
    """Messages call the place by this name, such as data.path."""
    config: DataConfig
    """Its `root`, `label_column` and `split` are those that hold for this place."""
    is_validation: bool = False

    @property
    def min_classes(self) -> int:
        """A single folder is no labelling for training, but validation may cover a single class."""
        return 1 if self.is_validation else 2

    @property
    def reads_labels(self) -> bool:
        return (self.config.label_column or "").lower() != "none"

    def key_for(self, name: str) -> str:
        """Return the key that sets this for the place, such as data.val_root for `root`."""
        if self.is_validation and name in _KEYS_WITH_A_TWIN_FOR_VALIDATION:
            return f"data.val_{name}"
        return f"data.{name}"

    def keys(self, **values: object) -> str:
        """Return the overrides that give these values to the place, as they are typed in a shell."""
        return " ".join(f"{self.key_for(name)}={shlex.quote(str(value))}" for name, value in values.items())

    def keys_to_exclude(self, patterns: list[str]) -> str:
        return self.keys(exclude=",".join(dict.fromkeys([*patterns_in(self.config.exclude), *patterns])))
