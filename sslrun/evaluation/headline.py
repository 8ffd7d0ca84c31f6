"""Names the one score of a protocol by which networks are compared."""

from typing import NamedTuple

IMAGE_SCORES = "image_scores"
"""Under this key, a protocol's scores may list what each scored image adds to the headline, always in one order.

The standard error of their mean is the headline's. `compare` pairs them between networks, and no file holds them.
"""


class Headline(NamedTuple):
    key: str
    title: str


TOP1 = Headline("top1", "top-1 %")
