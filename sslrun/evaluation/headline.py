"""Names the one score of a protocol by which networks are compared."""

from collections.abc import Mapping
from typing import Any, NamedTuple

IMAGE_SCORES = "image_scores"
"""Under this key, a protocol's scores may list what each scored image adds to the headline, always in one order.

The standard error of their mean is the headline's. `compare` pairs them between networks, and no file holds them.
A headline that is no mean over images lists the jackknife's pseudo-values instead.
"""
CLASS_AP = "class_ap"
"""Only the scores of images with several labels have this key, for each class's average precision."""


class Headline(NamedTuple):
    key: str
    title: str


TOP1 = Headline("top1", "top-1 %")
MAP = Headline("map", "mAP %")


def headline_of(scores: Mapping[str, Any], usual: Headline) -> Headline:
    """Return the protocol's `usual` headline, unless these scores are of images with several labels."""
    return MAP if CLASS_AP in scores else usual
