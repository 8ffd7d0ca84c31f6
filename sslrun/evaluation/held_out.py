"""Sets training images aside, on which a probe's hyperparameter is chosen."""

import numpy as np

from sslrun.data.subset import places_in_class
from sslrun.errors import UserError
from sslrun.evaluation.multi_label import PRESENT, rarest_classes
from sslrun.seeding import Stream, derive


def held_out_rows(labels: np.ndarray, share: float, seed: int, purpose: str, cure: str) -> np.ndarray:
    """Return a mask of the same share of each class: at least one image, and never its last.

    `labels` is [n], or targets [n, classes]. `purpose` and `cure` complete the error if no image can be spared.
    """
    classes = labels
    has_class = np.ones(len(labels), bool)
    if labels.ndim == 2:
        classes = rarest_classes(labels)
        has_class = (labels == PRESENT).any(axis=1)
    counts = np.bincount(classes)
    quotas = np.minimum(np.rint(counts * share).clip(1), counts - 1)
    chosen = places_in_class(classes, derive(seed, Stream.EVALUATION)) < quotas[classes]
    if not (chosen & has_class).any():
        raise UserError(f"Each class has one training image, so none can be held out to {purpose}.\n{cure}")
    return chosen
