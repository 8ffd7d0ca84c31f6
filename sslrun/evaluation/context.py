"""Gives a protocol one network and the images. All ranks encode, and rank 0 does the rest, which is a small part."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image

from sslrun.data.source import NO_LABEL, Source
from sslrun.data.splits import Splits
from sslrun.data.views.config import ViewsConfig
from sslrun.errors import UserError
from sslrun.evaluation.accuracy import Labelled
from sslrun.evaluation.features import Encoded, FrozenEncoder
from sslrun.evaluation.multi_label import ABSENT, IGNORED, PRESENT, has_label_sets, targets_of
from sslrun.runtime.rank_sync import Advance, on_first_rank

log = logging.getLogger(__name__)

_WORDS = {"train": "training images", "val": "validation images"}


@dataclass
class Context:
    """Holds what a protocol works on, and notes what the result must mention. All ranks call its methods together."""

    splits: Splits
    encoder: FrozenEncoder
    seed: int
    views: ViewsConfig | None = None
    counts: dict[str, int] = field(default_factory=dict)
    """So many images of each split went into the result."""
    warnings: list[str] = field(default_factory=list)
    picture: Image.Image | None = None
    """A protocol may leave a picture here, which `evaluate` writes beside the scores."""

    @property
    def multi_label(self) -> bool:
        """Return whether an image of either split has several labels. The labels of both are then targets."""
        return has_label_sets(self.splits.train, self.splits.val)

    def source(self, split: str) -> Source:
        """Return the images of the split `train` or `val`."""
        source = getattr(self.splits, split)
        if source is None:
            raise UserError("eval.split=val, but there are no validation images.\nAdd data.val_path.")
        return source

    def with_labels(self, split: str) -> np.ndarray:
        """Return the indices of a split's images that have a label. With several labels, lacking a class is one too."""
        source = self.source(split)
        if self.multi_label:
            return np.flatnonzero((targets_of(source, np.arange(len(source))) != IGNORED).any(axis=1))
        return np.flatnonzero(source.labels != NO_LABEL)

    def encode(self, split: str, indices: np.ndarray) -> Encoded:
        """Return the features of these images on rank 0, and count them. `encoder.stream` gives them batch by batch."""
        encoded = self.encoder.centered(self.source(split), indices, _WORDS[split])
        self.counts[split] = len(encoded.indices)
        return encoded

    def label(self, split: str, encoded: Encoded) -> Labelled:
        """Return encoded images of a split with their labels, on the device."""
        device = self.encoder.precision.device
        source = self.source(split)
        if self.multi_label:
            labels = torch.from_numpy(targets_of(source, encoded.indices))
        else:
            labels = torch.from_numpy(source.labels[encoded.indices]).long()
        return Labelled(encoded.features.to(device), labels.to(device))

    def labelled(self, split: str) -> Labelled:
        """Encode all of a split's images that have a label, and return them on the device of rank 0."""
        return self.label(split, self.encode(split, self.with_labels(split)))

    def on_first_rank(self, title: str, compute: Callable[[Advance], dict]) -> dict:
        """Return what `compute` gives on rank 0, which has the features. The other ranks wait, and get nothing."""
        return on_first_rank(title, compute)

    def require_one_label(self, protocol: str) -> None:
        """Raise a UserError if an image has several labels."""
        if self.multi_label:
            raise UserError(
                f"eval={protocol} needs one label for each image, and some of these have several.\n"
                "eval=knn, eval=linear and eval=low_shot score such images by their mean average precision."
            )

    def require_classes(self, protocol: str, needs_val: bool = True) -> None:
        """Raise a UserError unless the labels allow a classification, and warn of images without one."""
        train = self.splits.train
        val = self.splits.val
        labelled = self.with_labels("train")
        classes = len(self._classes_in("train"))
        if classes < 2:
            raise UserError(
                f"eval={protocol} needs labels of two classes or more, and data.path has "
                f"{'one class' if classes else 'no labels'}.\n"
                "Give it a folder for each class, or a list with labels. eval=health needs none, and "
                "eval=segmentation takes masks."
            )
        if val is None and needs_val:
            without_val = "eval=health needs" if self.multi_label else "eval=retrieval and eval=health need"
            raise UserError(
                f"eval={protocol} needs labelled validation images to score.\n"
                f"Add data.val_path. {without_val} only data.path."
            )
        if val is not None and not len(self._classes_in("val")):
            raise UserError(
                f"No image of data.val_path is in a class of data.path, such as {train.classes[0]!r}.\n"
                "Classes are matched by name. To retrieve among other classes, give them alone as data.path."
            )
        unlabelled = len(train) - len(labelled)
        if unlabelled:
            self.warn(f"Left out {unlabelled:,} of the {len(train):,} training images: they have no label.")
        if self.multi_label and val is not None:
            self._warn_of_unscored_classes()
            self._warn_of_images_without_a_class()

    def _classes_in(self, split: str) -> np.ndarray:
        """Return the classes that at least one image of the split has."""
        source = self.source(split)
        if self.multi_label:
            return np.flatnonzero((targets_of(source, np.arange(len(source))) == PRESENT).any(axis=0))
        return np.setdiff1d(source.labels, NO_LABEL)

    def _warn_of_unscored_classes(self) -> None:
        names = self.splits.train.classes
        missing = np.setdiff1d(np.arange(len(names)), self._classes_in("val"))
        if len(missing):
            self.warn(
                f"The mAP leaves out {len(missing):,} of the {len(names):,} classes, such as {names[missing[0]]!r}: "
                "no validation image has them."
            )

    def _warn_of_images_without_a_class(self) -> None:
        """Say so, because an empty cell of a list may also mean that nobody has labelled the image."""
        for split, words in _WORDS.items():
            targets = targets_of(self.source(split), self.with_labels(split))
            count = int((targets == ABSENT).all(axis=1).sum())
            if count:
                self.warn(f"{count:,} of the {len(targets):,} {words} have no class. They count as lacking each.")

    def warn(self, message: str) -> None:
        """Show a warning, and keep it for the result."""
        self.warnings.append(message)
        log.warning(message)
