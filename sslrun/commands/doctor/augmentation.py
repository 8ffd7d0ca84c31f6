"""Compares the GPU's Triton kernels for augmentation with torch's operations on the CPU."""

import functools
import math

import numpy as np
import torch

from sslrun.commands.doctor.base import Site, Test
from sslrun.commands.doctor.report import Finding, name_ranks
from sslrun.data.config import DataConfig
from sslrun.data.sources.demo import SUBSET_FILE
from sslrun.data.views.augment import Augmenter, blur_radius
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.parameters import draw
from sslrun.seeding import derive

_TOLERANCE = 5e-5
_IMAGES = 64
_VIEWS = ViewsConfig(brightness=0.8, contrast=0.8, saturation=0.8, hue=0.5, blur_p=[0.5], solarize_p=[0.3])

_CURE_FOR_ERRORS = (
    "Install the Triton that belongs to this torch, a C compiler (or name one in CC) and Python's headers, and set "
    "TRITON_CACHE_DIR to a folder on the node's own disk. Until then, training augments with torch, more slowly."
)
_CURE_FOR_WRONG_VALUES = (
    "Empty Triton's cache (TRITON_CACHE_DIR, or ~/.triton), and install the Triton that belongs to this torch. "
    "If only some ranks are wrong, have their GPUs checked."
)


def tests(site: Site) -> list[Test]:
    return [Test("Triton augmentation", functools.partial(_largest_error, site.device), _judge, _CURE_FOR_ERRORS)]


def _crops() -> torch.Tensor:
    """Return uint8 [n, 56, 56, 3]. Three grey images make a coloured one, and 56 pixels span several tiles."""
    with np.load(SUBSET_FILE) as subset:
        grey = torch.from_numpy(subset["val_images"][: 3 * _IMAGES])
    coloured = grey.unflatten(0, (_IMAGES, 3)).permute(0, 2, 3, 1)
    return coloured.repeat(1, 2, 2, 1).contiguous()


def _largest_error(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    # Not through the Augmenter, which would fall back on torch and so compare torch with itself.
    from sslrun.data.views.triton_kernels import augment

    crops = _crops()
    data = DataConfig()
    draws = draw(_VIEWS, 0, derive(np.arange(len(crops))))
    expected = Augmenter(data, _VIEWS, torch.device("cpu"), torch.float32).apply(crops, draws)
    table = torch.from_numpy(draws.table()).to(device, torch.float32)
    scale = 1 / torch.tensor(data.std).to(device)
    shift = -scale * torch.tensor(data.mean).to(device)
    views = augment(crops.to(device), table, scale, shift, blur_radius(_VIEWS, crops.shape[1]))
    errors = (views.cpu().permute(0, 3, 1, 2) - expected).abs()
    return float(errors.nan_to_num(nan=math.inf).max())


def _judge(errors: list[float | None]) -> Finding:
    measured = {rank: error for rank, error in enumerate(errors) if error is not None}
    if not measured:
        return Finding("skipped", "On a CPU, torch does the augmentation.")
    largest = max(measured.values())
    wrong = [rank for rank, error in measured.items() if error > _TOLERANCE]
    if wrong:
        summary = f"The views of {name_ranks(wrong)} differ from torch's by {largest:.1e}; {_TOLERANCE:g} is allowed."
        return Finding("failed", summary, _CURE_FOR_WRONG_VALUES)
    return Finding("passed", f"equal to torch's within {largest:.1e}", details={"difference": largest})
