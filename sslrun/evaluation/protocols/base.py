"""Defines what a protocol is: its keys, its run and its table.

Help and the checks of the keys import every protocol. So that they do not wait for torch, a protocol imports what
needs torch or NumPy inside `run`.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from sslrun.evaluation.headline import TOP1, Headline
from sslrun.settings import Section, setting

if TYPE_CHECKING:
    from sslrun.evaluation.context import Context

Scores = dict[str, Any]
"""These are plain values for the JSON file. They are empty on the ranks after the first."""


@dataclass
class EncodingConfig(Section):
    """Holds the `eval` keys that every protocol and `embed` have. An operational key is left out of the digest."""

    takes_views: ClassVar[bool] = False
    """If true, the command has the `views` keys, which default to one crop and flip."""
    trains: ClassVar[bool] = False
    """If true, the command fine-tunes the network before `run`, by the recipe in configs/eval/NAME.yaml."""
    reads_masks: ClassVar[bool] = False
    """If true, the result depends on `data.masks` and `data.val_masks`."""

    batch_size: int = setting("The network encodes this many images in one pass.", 256, at_least=1, operational=True)

    def uses_views(self) -> bool:
        """Return whether, with these values, any image is augmented."""
        return self.takes_views

    def check(self, typed_keys: Sequence[str]) -> None:
        """Raise a UserError if the values, or the keys that the user has typed, contradict each other."""


@dataclass
class SplitConfig(EncodingConfig):
    """Adds the choice of a split, for work that needs only one."""

    split: str = setting(
        "This chooses the images to encode: `train` is `data.path`, and `val` is `data.val_path`.",
        "train",
        choices=("train", "val"),
    )


class EvalProtocol(abc.ABC):
    """Scores a network. It holds only its config, so one protocol may score several networks in turn."""

    Config: ClassVar[type[EncodingConfig]] = EncodingConfig
    headline: ClassVar[Headline] = TOP1

    def __init__(self, config: Any) -> None:
        self.config = config

    @abc.abstractmethod
    def run(self, context: "Context") -> Scores:
        """Return the scores of the context's network on its images. All ranks call it together."""

    @abc.abstractmethod
    def table(self, scores: Scores) -> str:
        """Return the scores as text for the console."""
