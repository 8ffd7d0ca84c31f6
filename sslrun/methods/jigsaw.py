import dataclasses
import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.errors import UserError
from sslrun.methods.base import Method, Outputs, encode_views, project
from sslrun.methods.parts.draws import to_device
from sslrun.methods.parts.tiles import TilesConfig, cut_tiles
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.schedules import Progress
from sslrun.seeding import keyed_uniform
from sslrun.settings import setting


@dataclass
class JigsawConfig(TilesConfig):
    permutations: int = setting("The tiles come in one of this many orders, which are Jigsaw's classes.", at_least=2)
    hidden_dim: int = setting("Each tile's features are reduced to this width before they are joined.", at_least=1)
    layers: int = setting("The classifier of the joined tiles has this many layers.", at_least=1)
    batch_norm: bool = setting("Put BatchNorm after the hidden layers of Jigsaw's classifier.")


class Jigsaw(Method):
    """Noroozi and Favaro, "Unsupervised Learning of Visual Representations by Solving Jigsaw Puzzles", 2016.

    The backbone sees each of an image's shuffled tiles alone. The loss is the cross-entropy of telling their order.
    """

    Config = JigsawConfig
    min_views = max_views = 1
    couples_samples = False
    loss_only_outputs = ("logits",)

    def __init__(self, config: JigsawConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        self.permutations = distant_permutations(config.permutations, config.tile_count)
        width = config.hidden_dim
        norm = [nn.BatchNorm1d(width)] if config.batch_norm else []
        self.tile_head = nn.Sequential(nn.Linear(backbone.feature_dim, width, bias=not norm), *norm, nn.ReLU())
        hidden_widths = [width] * (config.layers - 1)
        self.head = mlp([config.tile_count * width, *hidden_widths, config.permutations], config.batch_norm)

    @classmethod
    def derived_sides(cls, config: JigsawConfig, view_sides: list[int]) -> list[int]:
        return [config.tile_side(view_sides[0])]

    def encode(self, batch: Batch) -> Outputs:
        draws = keyed_uniform(batch.keys, "sslrun.permutation", 1)[:, 0]
        classes = (draws * len(self.permutations)).astype(np.int64)
        tiles = cut_tiles(batch.views[0], batch.keys, self.permutations[classes], self.config)
        features = encode_views(self.backbone, dataclasses.replace(batch, views=tiles))  # [tiles, n, width]
        return {
            "logits": self.head(project(self.tile_head, features).flatten(1)),  # [n, permutations]
            "classes": to_device(classes, features),
            "features": features.detach().mean(dim=0),
        }

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        return F.cross_entropy(outputs["logits"], outputs["classes"])


def distant_permutations(count: int, tiles: int) -> np.ndarray:
    """Return different permutations [count, tiles] with the largest mean Hamming distance, which the paper seeks.

    That is reached when every tile takes every place equally often. So random permutations come in all their shifts.
    """
    if count > math.factorial(tiles):
        orders = math.factorial(tiles)
        raise UserError(f"loss.permutations={count}, and {tiles} tiles have {orders} orders.\nLower it to {orders}.")
    unshifted = np.array([(0, *rest) for rest in itertools.permutations(range(1, tiles))])
    luck = keyed_uniform(np.zeros((), np.uint64), "sslrun.permutations", len(unshifted))
    chosen = unshifted[luck.argsort()[: math.ceil(count / tiles)]]
    shifted = (chosen[:, None] + np.arange(tiles)[:, None]) % tiles  # [chosen, shifts, tiles]
    return shifted.reshape(-1, tiles)[:count]
