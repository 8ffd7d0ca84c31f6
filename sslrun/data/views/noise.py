"""Turns keyed uniform numbers into those of other distributions, by formulas that need no generator."""

import numpy as np

from sslrun.seeding import keyed_uniform


def keyed_normal(keys: np.ndarray, stream: str, count: int) -> np.ndarray:
    """Return `count` standard normal numbers for each key, by the Box-Muller transform."""
    radii, angles = np.split(keyed_uniform(keys, stream, 2 * count), 2, axis=-1)
    return np.sqrt(-2 * np.log1p(-radii)) * np.cos(2 * np.pi * angles)


def keyed_beta(keys: np.ndarray, stream: str, alphas: np.ndarray | float) -> np.ndarray:
    """Return a number of the distribution Beta(alpha, alpha) for each key.

    That is 1/2 + t / (2 sqrt(2 alpha + t^2)) for Student's t with 2 alpha degrees of freedom, which has a polar form.
    """
    radii, angles = keyed_uniform(keys, stream, 2).T
    powers = radii ** (1 / alphas)
    offsets = np.sqrt(1 - powers) * np.cos(2 * np.pi * angles)
    return (1 + offsets / np.sqrt(powers + offsets**2)) / 2
