from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.source import NO_LABEL, Source
from sslrun.data.views.config import ViewsConfig
from sslrun.errors import UserError
from sslrun.methods.base import Method, Outputs, encode_views
from sslrun.methods.config import MethodConfig
from sslrun.methods.parts.mixing import mixed_batch
from sslrun.models.backbone import Backbone
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class SupervisedConfig(MethodConfig):
    classes: int | None = setting(
        "The classifier has this many outputs; null takes the number of classes in the training set.", at_least=2
    )
    label_smoothing: float = setting(
        "Label smoothing spreads this share of the target over all classes.", at_least=0, at_most=1
    )
    mixup_alpha: float = setting(
        "Mixup blends each image with another of the batch, by a weight from Beta(alpha, alpha); 0 leaves it out.",
        0.0,
        at_least=0,
    )
    cutmix_alpha: float = setting(
        "CutMix pastes a box of another image of the batch, with an area from Beta(alpha, alpha); 0 leaves it out. "
        "With mixup too, each image gets one of the two.",
        0.0,
        at_least=0,
    )
    head_std: float | None = setting(
        "The classifier starts with normal weights of this standard deviation and no bias; null is torch's default.",
        None,
        at_least=0,
    )


class Supervised(Method):
    """The supervised baseline trains a linear classifier on the features, by the cross-entropy with the labels."""

    Config = SupervisedConfig
    min_views = max_views = 1
    couples_samples = False

    def __init__(self, config: SupervisedConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        assert config.classes is not None, "`fit` comes first"
        self.head = nn.Linear(backbone.feature_dim, config.classes)
        if config.head_std is not None:
            nn.init.normal_(self.head.weight, std=config.head_std)
            nn.init.zeros_(self.head.bias)

    @classmethod
    def fit(cls, config: SupervisedConfig, source: Source) -> list[str]:
        if source.label_sets is not None:
            raise UserError(
                "loss=supervised needs one label for each image, and some of the training images have several.\n"
                "Choose a method that needs no labels. `sslrun evaluate` scores its network on such images."
            )
        count = len(source.classes)
        if count < 2:
            raise UserError(
                f"loss=supervised needs labels of at least two classes, and the training images have {count}.\n"
                "Sort them into class folders, or give a file list with labels."
            )
        config.classes = config.classes or count
        if config.classes < count:
            raise UserError(f"loss.classes={config.classes} is below the data's {count} classes.\nSet it to null.")
        unlabelled = int((source.labels == NO_LABEL).sum())
        if unlabelled:
            return [f"{unlabelled} training images have no label, and add nothing to the loss."]
        return []

    def before_step(self, batch: Batch) -> Batch:
        if not (self.config.mixup_alpha or self.config.cutmix_alpha):
            return batch
        return mixed_batch(batch, self.config.mixup_alpha, self.config.cutmix_alpha)

    def encode(self, batch: Batch) -> Outputs:
        features = encode_views(self.backbone, batch)[0]
        of_mixing: Outputs = {key: batch.extras[key] for key in ("own_shares", "partner_labels") if key in batch.extras}
        return {"logits": self.head(features), "labels": batch.labels, "features": features.detach(), **of_mixing}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        losses = self._cross_entropies(outputs["logits"], outputs["labels"])
        if "own_shares" in outputs:
            of_partners = self._cross_entropies(outputs["logits"], outputs["partner_labels"])
            losses = of_partners.lerp(losses, outputs["own_shares"])
        # Divided by all images: the number with a label differs by rank and micro-batch.
        return losses.mean()

    def _cross_entropies(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing = self.config.label_smoothing
        return F.cross_entropy(logits, labels, ignore_index=NO_LABEL, reduction="none", label_smoothing=smoothing)
