from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.source import NO_LABEL, Source
from sslrun.data.views.config import ViewsConfig
from sslrun.errors import UserError
from sslrun.methods.base import Method, Outputs, encode_views
from sslrun.methods.config import MethodConfig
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


class Supervised(Method):
    """The supervised baseline trains a linear classifier on the features, by the cross-entropy with the labels."""

    Config = SupervisedConfig
    min_views = max_views = 1
    couples_samples = False

    def __init__(self, config: SupervisedConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        assert config.classes is not None, "`fit` comes first"
        self.head = nn.Linear(backbone.feature_dim, config.classes)

    @classmethod
    def fit(cls, config: SupervisedConfig, source: Source) -> list[str]:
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

    def encode(self, batch: Batch) -> Outputs:
        features = encode_views(self.backbone, batch)[0]
        return {"logits": self.head(features), "labels": batch.labels, "features": features.detach()}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        # Divided by all images: the number with a label differs by rank and micro-batch.
        return F.cross_entropy(
            outputs["logits"],
            outputs["labels"],
            ignore_index=NO_LABEL,
            reduction="none",
            label_smoothing=self.config.label_smoothing,
        ).mean()
