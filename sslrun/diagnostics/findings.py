"""What a validation step finds: metrics, and each image's own result, which pairs two steps image by image."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sslrun.data.source import Source


class ImageResults(NamedTuple):
    indices: np.ndarray
    """These are the rising places of the readable images in their source."""
    values: np.ndarray
    """These have a row an image, such as whether it was classified rightly."""
    conditions: str
    """This is a digest of the images and settings. Results compare only if it is equal."""


@dataclass
class Findings:
    metrics: dict[str, float] = field(default_factory=dict)
    results: dict[str, ImageResults] = field(default_factory=dict)
    """These are named after the metric that they make up."""

    def add(self, other: "Findings") -> None:
        self.metrics |= other.metrics
        self.results |= other.results


def conditions_of(images: list[tuple[Source, np.ndarray]], *settings: object) -> str:
    """Return a digest of these images of these sources, and of the settings. Moving a folder does not change it."""
    digest = hashlib.sha256(json.dumps(settings).encode())
    for source, indices in images:
        digest.update(indices.astype(np.int64).tobytes())
        digest.update(source.labels[indices].astype(np.int64).tobytes())
        # A few names tell another set from this one, and a Dataset may have to load an image to name it.
        for index in indices[:: 1 + len(indices) // 16].tolist():
            digest.update(os.fsencode(os.path.basename(source.name(index))))
    return digest.hexdigest()


def paired(start: ImageResults, now: ImageResults) -> tuple[np.ndarray, np.ndarray]:
    """Return both steps' values for the images that were readable both times."""
    _, start_rows, rows = np.intersect1d(start.indices, now.indices, return_indices=True)
    return start.values[start_rows], now.values[rows]
