"""Describes images that may have several labels by targets: int8 [images, classes] of PRESENT, ABSENT or IGNORED."""

import numpy as np

from sslrun.data.source import NO_LABEL, Source

PRESENT = 1
ABSENT = 0
IGNORED = -1
"""Such an entry counts neither in a fit nor in a score, like an object that Pascal VOC marks as difficult."""


def has_label_sets(*sources: Source | None) -> bool:
    """Return whether an image in any of these sources has several labels."""
    return any(source is not None and source.label_sets is not None for source in sources)


def targets_of(source: Source, indices: np.ndarray) -> np.ndarray:
    """Return the targets of these images. A source with one label an image has them too, since its partner may not."""
    if source.label_sets is None:
        labels = source.labels[indices]
        targets = (labels[:, None] == np.arange(len(source.classes))).astype(np.int8)
        targets[labels == NO_LABEL] = IGNORED
        return targets
    targets = source.label_sets[indices].astype(np.int8)
    if source.ignored_labels is not None:
        targets[source.ignored_labels[indices]] = IGNORED
    return targets


def rarest_classes(targets: np.ndarray) -> np.ndarray:
    """Return each image's rarest class, by which a sample is stratified, or the number of classes if it has none."""
    present = targets == PRESENT
    by_rarity = present.sum(axis=0).argsort(kind="stable")
    return np.where(present.any(axis=1), by_rarity[present[:, by_rarity].argmax(axis=1)], targets.shape[1])
