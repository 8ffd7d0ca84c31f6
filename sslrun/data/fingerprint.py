"""Recognises a data set after it was moved, or lost a few files, without reading all of it."""

import contextlib
import hashlib
from typing import TypedDict

from sslrun.data.source import Source, UnreadableImage


class Fingerprint(TypedDict):
    images: int
    samples: dict[str, str]
    """The SHA-256 of a few images' stored bytes, by index."""


def fingerprint(source: Source) -> Fingerprint:
    samples = {}
    for index in source.spread_indices(16):
        with contextlib.suppress(UnreadableImage):
            samples[str(index)] = hashlib.sha256(source.content(index)).hexdigest()
    return {"images": len(source), "samples": samples}


def same_data(before: Fingerprint, now: Fingerprint) -> bool:
    """As many images, and at least half of the samples still there and unchanged."""
    unchanged = before["samples"].items() & now["samples"].items()
    return before["images"] == now["images"] and 2 * len(unchanged) >= len(before["samples"])
