"""Decides which training images are left out for being validation images, and words what the user must know."""

import base64
import zlib
from dataclasses import dataclass, field

import numpy as np

from sslrun.data.overlap.matches import Matches
from sslrun.data.source import Source

NONE_LEFT_OUT = np.empty(0, np.int64)

_LEAST_REMAINDER = 0.05
"""If less than this share of the training images would remain, one set has been given for both."""


@dataclass(frozen=True)
class Overlap:
    left_out: np.ndarray = field(default_factory=NONE_LEFT_OUT.copy)
    """These images of the whole training source are not used, in ascending order."""
    in_training: int = 0
    """So many validation images are among the training images that are used."""
    caveat: str | None = None
    """This sentence belongs beside every score on the validation images, because they are not held out."""
    warnings: list[str] = field(default_factory=list)

    def counts(self) -> dict[str, int]:
        return {"left_out_of_training": len(self.left_out), "validation_images_in_training": self.in_training}

    def record(self) -> str:
        """Return `left_out` as a short text for a checkpoint: one bit for each image, compressed, in base64."""
        marks = np.zeros(self.left_out.max(initial=-1) + 1, bool)
        marks[self.left_out] = True
        return base64.b64encode(zlib.compress(np.packbits(marks).tobytes())).decode()


def recorded(text: str | None) -> np.ndarray:
    """Return the indices in an `Overlap.record`. A checkpoint without one left nothing out."""
    if text is None:
        return NONE_LEFT_OUT
    return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)))


def to_leave_out(matches: Matches, train: Source) -> np.ndarray:
    if _is_one_set(matches, train):
        return NONE_LEFT_OUT
    return np.unique(matches.train.indices)


def describe(matches: Matches, train: Source, val: Source | None, left_out: np.ndarray, used: np.ndarray) -> Overlap:
    """Return the outcome. `train` is the whole source, of which the images in `used` are trained on."""
    warnings = []
    if len(left_out):
        warnings.append(_about_left_out(matches.with_training_images(left_out), train, val, left_out))
    remaining = matches.with_training_images(used)
    in_training = len(np.unique(remaining.val.indices))
    if val is None or not in_training:
        return Overlap(left_out, warnings=warnings)
    caveat = _caveat(in_training, len(val))
    if _is_one_set(matches, train):
        advice = "Leaving them out would leave too little to train on. For a true score, give other validation images."
    else:
        advice = "A run keeps to the images that it began with. A new run.dir would leave them out of training."
    warnings.append(f"{caveat} One is {_example(remaining, train, val)}. {advice}")
    return Overlap(left_out, in_training, caveat, warnings)


def _is_one_set(matches: Matches, train: Source) -> bool:
    return len(train) - len(np.unique(matches.train.indices)) < _LEAST_REMAINDER * len(train)


def _caveat(in_training: int, images: int) -> str:
    if in_training == images:
        return f"These scores are on training images: all {images:,} validation images are also training images."
    return (
        f"These scores are partly on training images: {in_training:,} of the {images:,} validation images "
        f"{'is' if in_training == 1 else 'are'} also among the training images."
    )


def _about_left_out(matches: Matches, train: Source, val: Source | None, left_out: np.ndarray) -> str:
    counted = f"Left out {len(left_out):,} of the {len(train):,} training images"
    if val is None or len(np.unique(matches.train.indices)) < len(left_out):
        return f"{counted}, which were also validation images when this run began."
    return f"{counted}, which are also validation images, such as {_example(matches, train, val)}."


def _example(matches: Matches, train: Source, val: Source) -> str:
    in_train, in_val = matches.pair()
    if train.name(in_train) == val.name(in_val):
        return repr(train.name(in_train))
    return f"{train.name(in_train)!r}, the same as {val.name(in_val)!r}"
