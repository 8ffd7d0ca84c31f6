"""Declares the `eval` keys of `embed`."""

from dataclasses import dataclass

from sslrun.evaluation.protocols.base import SplitConfig
from sslrun.settings import setting


@dataclass
class EmbedConfig(SplitConfig):
    features: str = setting(
        "`image` writes one vector for each image, as [n, width]; `patches` writes the last layer's feature map, as "
        "[n, rows, columns, width].",
        "image",
        choices=("image", "patches"),
    )
