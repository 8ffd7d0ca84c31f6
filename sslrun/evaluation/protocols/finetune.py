"""`eval=finetune` scores the classifier that a supervised training makes of the whole network.

The trainer lies above this package, so commands/evaluate/finetune.py does the training before `run`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from sslrun.evaluation.protocols.base import EncodingConfig, EvalProtocol, Scores
from sslrun.evaluation.tables import accuracy_rows, aligned
from sslrun.settings import setting

if TYPE_CHECKING:
    from sslrun.evaluation.context import Context


@dataclass
class FinetuneConfig(EncodingConfig):
    takes_views: ClassVar[bool] = True
    trains: ClassVar[bool] = True

    dir: str | None = setting(
        "The fine-tuning runs in this folder; null is one beside `out`, named after the settings.",
        None,
        path=True,
        operational=True,
    )
    every_steps: int = setting(
        "The fine-tuning validates at multiples of this step; 0 is never.", 0, at_least=0, operational=True
    )
    pooling: str | None = setting(
        "A ViT is fine-tuned on its class token, or on the mean of its patch tokens; null keeps the network's own.",
        None,
        choices=("class", "mean"),
    )
    drop_path: float | None = setting(
        "The network is fine-tuned with this rate of stochastic depth; null keeps its own.", None, at_least=0, below=1
    )
    train_positions: bool = setting("The fine-tuning also trains a ViT's fixed sine-cosine positions.", False)


class Finetune(EvalProtocol):
    Config = FinetuneConfig
    config: FinetuneConfig

    def run(self, context: "Context") -> Scores:
        from sslrun.evaluation.accuracy import accuracies, places_of

        # The encoder ends in the trained head, so its features are the logits of the classes.
        logits, labels = context.labelled("val")
        classes = len(context.splits.train.classes)
        return context.on_first_rank("Scoring", lambda _: accuracies(places_of(labels, logits), labels, classes))

    def table(self, scores: Scores) -> str:
        return aligned([*accuracy_rows(scores), ["steps", f"{scores['steps']:,}"]])
