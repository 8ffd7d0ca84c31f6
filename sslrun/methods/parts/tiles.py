"""Cuts views into the tiles of a jigsaw puzzle."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sslrun.methods.config import MethodConfig
from sslrun.methods.parts.draws import to_device
from sslrun.seeding import keyed_uniform
from sslrun.settings import setting


@dataclass
class TilesConfig(MethodConfig):
    grid: int = setting("The puzzle has this many cells a side, and one tile in each.", at_least=2, at_most=3)
    tile_fraction: float = setting(
        "A tile's side is this share of its cell's. It lies at a random place, so that edges give nothing away.",
        above=0,
        at_most=1,
    )

    @property
    def tile_count(self) -> int:
        return self.grid**2

    def tile_side(self, view_side: int) -> int:
        return max(1, round(view_side // self.grid * self.tile_fraction))


def cut_tiles(view: Tensor, keys: np.ndarray, cells: np.ndarray, config: TilesConfig) -> list[Tensor]:
    """Return one tile [n, channels, side, side] for each column of `cells` [n, tiles], which count row by row."""
    cell_side = view.shape[-1] // config.grid
    side = config.tile_side(view.shape[-1])
    draws = keyed_uniform(keys, "sslrun.tiles", 2 * config.tile_count).T.reshape(2, config.tile_count, len(keys))
    shifts = (draws * (cell_side - side + 1)).astype(np.int64)
    corners = np.stack(np.divmod(cells.T, config.grid)) * cell_side + shifts  # [2, tiles, n]
    rows, columns = to_device(corners[..., None] + np.arange(side), view)  # Each is [tiles, n, side].
    samples = torch.arange(len(view), device=view.device)[:, None, None]
    pixels = view.permute(0, 2, 3, 1)[samples, rows[..., :, None], columns[..., None, :]]
    return list(pixels.contiguous().permute(0, 1, 4, 2, 3))
