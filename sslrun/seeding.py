"""Makes random numbers as a pure function of integers.

A generator has a history; a hash has none. So a sample's draws are the same on any rank, in any
worker, after any interruption and with any version of NumPy or torch.
"""

import enum
import hashlib

import numpy as np
from numpy.typing import ArrayLike

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class Stream(enum.IntEnum):
    """A stream says what the numbers are for. Changing a value changes every run."""

    ORDER = 1
    SAMPLE = 2
    CROP = 3
    COLOR = 4
    DEPTH = 5
    TORCH = 6
    BANK = 7
    REPLACEMENT = 8
    MASK = 9
    DIRECTIONS = 10
    SUBSET = 11
    EVALUATION = 12
    MONITOR = 13
    ORIENTATION = 14
    TEACHER_VIEWS = 15
    CHANNELS = 20
    REGION = 21
    STATISTICS = 22
    NEGATIVES = 40
    WHOLE_SET = 41


_METHOD_STREAMS = {"sslrun.mask": Stream.MASK, "sslrun.directions": Stream.DIRECTIONS}
"""The names under which the built-in methods draw."""


def derive(*parts: ArrayLike) -> np.ndarray:
    """Hash integers, or arrays of them that broadcast together, to uint64 keys (SplitMix64's mixer)."""
    key: np.ndarray = np.zeros((), np.uint64)
    with np.errstate(over="ignore"):
        for part in parts:
            key = (key ^ np.asarray(part).astype(np.uint64)) + _GOLDEN_RATIO
            key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            key = key ^ (key >> np.uint64(31))
    return key


def uniform(keys: np.ndarray, stream: int, count: int) -> np.ndarray:
    """Return `count` numbers in [0, 1) for each key, in the shape [*keys.shape, count]."""
    bits = derive(derive(keys, stream)[..., None], np.arange(count))
    return (bits >> np.uint64(11)) * 2.0**-53


def stream_number(name: str) -> int:
    """Return the number of a named stream. A user's name gets one of 2**63 numbers above those of `Stream`."""
    if name in _METHOD_STREAMS:
        return _METHOD_STREAMS[name]
    digest = hashlib.sha256(name.encode()).digest()
    return int.from_bytes(digest[:8], "little") | 2**63


def keyed_uniform(keys: np.ndarray, stream: str, count: int) -> np.ndarray:
    """Return `count` numbers in [0, 1) for each key, as [*keys.shape, count]. Each stream's name gives other ones."""
    return uniform(keys, stream_number(stream), count)


def shuffled(positions: np.ndarray, length: int, key: np.ndarray) -> np.ndarray:
    """Return the items at `positions` of a random permutation of range(length).

    A Feistel network permutes the next power of four, and is applied again to whatever lands
    beyond `length`. The cost follows the number of positions, not the length.
    """
    half_bits = np.uint64(max(2, ((length - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    round_keys = derive(key, np.arange(6))
    items = positions.astype(np.uint64)
    pending = np.arange(len(items))
    while len(pending):
        left, right = items[pending] >> half_bits, items[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (derive(right ^ round_key) & mask)
        items[pending] = (left << half_bits) | right
        pending = pending[items[pending] >= length]
    return items.astype(np.int64)
