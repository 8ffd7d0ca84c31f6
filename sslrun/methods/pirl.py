import dataclasses
from dataclasses import dataclass

from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.source import Source
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import EncodeSet, Method, Outputs, encode_views, project
from sslrun.methods.parts.draws import to_device
from sslrun.methods.parts.instances import (
    Candidates,
    InstanceConfig,
    candidates_from_bank,
    candidates_from_batch,
    instance_loss,
)
from sslrun.methods.parts.masks import random_patch_order
from sslrun.methods.parts.memory_bank import MemoryBank
from sslrun.methods.parts.tiles import TilesConfig, cut_tiles
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.schedules import Progress
from sslrun.settings import probability, setting


@dataclass
class PIRLConfig(InstanceConfig, TilesConfig):
    batch_norm: bool = setting("Put BatchNorm on the embeddings, which the paper does not do.")
    puzzle_weight: float = probability("PIRL's lambda: the puzzle's loss has this weight, and the image's the rest.")


class PIRL(Method):
    """Misra and van der Maaten, "Self-Supervised Learning of Pretext-Invariant Representations", 2020.

    The first view, and the second as a shuffled jigsaw puzzle, each pick the image's row from a memory bank.
    """

    Config = PIRLConfig
    embedding = "images"
    max_views = 2
    couples_samples = False

    def __init__(self, config: PIRLConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        dim = config.output_dim
        self.head = mlp([backbone.feature_dim, dim], config.batch_norm, last_norm=True)
        self.tile_head = nn.Linear(backbone.feature_dim, dim)
        self.puzzle_head = mlp([config.tile_count * dim, dim], config.batch_norm, last_norm=True)
        self.bank = MemoryBank(config.images, dim)

    @classmethod
    def fit(cls, config: PIRLConfig, source: Source) -> list[str]:
        config.images = len(source)
        return []

    @classmethod
    def derived_sides(cls, config: PIRLConfig, view_sides: list[int]) -> list[int]:
        return [config.tile_side(view_sides[1])]

    def before_epoch(self, encode_set: EncodeSet, progress: Progress) -> None:
        if progress.step == 0 and self.config.encoded_start:
            for outputs in encode_set():
                self.bank.write(outputs["indices"], outputs["images"])

    def encode(self, batch: Batch) -> Outputs:
        order = random_patch_order(batch.keys, self.config.tile_count)
        tiles = cut_tiles(batch.views[1], batch.keys, order, self.config)
        features = encode_views(self.backbone, dataclasses.replace(batch, views=[batch.views[0], *tiles]))
        return {
            "images": self.head(features[0]),  # [n, dim]: the paper's f(v_I)
            "puzzles": self.puzzle_head(project(self.tile_head, features[1:]).flatten(1)),  # [n, dim]: g(v_I^t)
            "indices": to_device(batch.indices, features),
            "features": features[0].detach(),
        }

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        m = candidates_from_bank(self.bank, outputs["indices"], self.config.negatives, progress.step, outputs["images"])
        return self._loss_among(m, outputs)

    def validation_loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        return self._loss_among(candidates_from_batch(outputs["images"]), outputs)

    def _loss_among(self, m: Candidates, outputs: Outputs) -> Tensor:
        puzzle_loss = instance_loss(outputs["puzzles"], m, self.config)
        image_loss = instance_loss(outputs["images"], m, self.config)
        return self.config.puzzle_weight * puzzle_loss + (1 - self.config.puzzle_weight) * image_loss

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        self.bank.write(outputs["indices"], outputs["images"], self.config.bank_momentum)
