"""`eval=segmentation` predicts each pixel's class from the frozen patch features, and scores that against masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from sslrun.errors import UserError
from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.headline import Headline
from sslrun.evaluation.protocols.base import EncodingConfig, EvalProtocol, Scores
from sslrun.evaluation.tables import aligned
from sslrun.settings import setting

if TYPE_CHECKING:
    from sslrun.evaluation.context import Context

_HEAD_OF_KEY = {"eval.k": "knn", "eval.temperature": "knn", "eval.weight_decay": "linear"}


@dataclass
class SegmentationConfig(EncodingConfig):
    reads_masks: ClassVar[bool] = True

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


class Segmentation(EvalProtocol):
    Config = SegmentationConfig
    config: SegmentationConfig
    headline = Headline("miou", "mIoU %")

    def run(self, context: "Context") -> Scores:
        from sslrun.evaluation.patches.scores import segmentation_scores

        return segmentation_scores(context, self.config)

    def table(self, scores: Scores) -> str:
        classes = [["class", "IoU %", "pixels %"]]
        all_pixels = sum(scores["class_pixels"])
        for name, iou, pixels in zip(scores["class_names"], scores["class_iou"], scores["class_pixels"], strict=True):
            if iou is not None:
                classes.append([name, f"{iou:.2f}", f"{100 * pixels / all_pixels:.2f}"])
        summary = [
            ["mIoU %", f"{scores['miou']:.2f}"],
            ["pixel accuracy %", f"{scores['pixel_accuracy']:.2f}"],
            ["head", scores["head"]],
            ["patches in the bank", f"{scores['bank_size']:,} of {scores['bank_available']:,}"],
        ]
        return f"{aligned(classes)}\n\n{aligned(summary)}"
