"""`eval=segmentation` predicts each pixel's class from the frozen patch features, and scores that against masks."""

from collections.abc import Sequence
from dataclasses import dataclass

from sslrun.errors import UserError
from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.protocols.base import EncodingConfig
from sslrun.settings import setting

_HEAD_OF_KEY = {"eval.k": "knn", "eval.temperature": "knn", "eval.weight_decay": "linear"}


@dataclass
class SegmentationConfig(EncodingConfig):
    batch_size: int = setting(
        "In a segmentation, one pass of the network has at most the pixels of this many squares of `data.size`.",
        16,
        at_least=1,
        operational=True,
    )
    head: str = setting(
        "A patch gets its class from its nearest neighbours in the bank (`knn`), or from a linear classifier that is "
        "fitted to the bank (`linear`).",
        "knn",
        choices=("knn", "linear"),
    )
    ignore_index: int | None = setting(
        "Pixels with this value in their mask do not count; with null, all do.", EvalConfig.ignore_index
    )
    bank_size: int = setting("The segmentation's bank holds at most this many patches.", 100_000, at_least=1)
    bank_images: int = setting(
        "The bank's patches come from at most this many training images, which the seed chooses.", 5000, at_least=1
    )
    k: int = setting("This many nearest patches of the bank vote, by cosine similarity.", 30, at_least=1)
    temperature: float = setting("A neighbouring patch's vote weighs exp(similarity / temperature).", 0.02, above=0)
    weight_decay: float = setting(
        "The linear head's weights on standardised patch features decay by this.", 0.001, above=0
    )

    def check(self, typed_keys: Sequence[str]) -> None:
        for key in typed_keys:
            head = _HEAD_OF_KEY.get(key, self.head)
            if head != self.head:
                raise UserError(f"{key} has no effect with eval.head={self.head}.\nIt goes with eval.head={head}.")
