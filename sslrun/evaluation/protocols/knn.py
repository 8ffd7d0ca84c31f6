"""`eval=knn` classifies each validation image by a weighted vote of the nearest training images."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.protocols.base import EncodingConfig, EvalProtocol, Scores
from sslrun.evaluation.tables import accuracy_rows, aligned
from sslrun.settings import setting

if TYPE_CHECKING:
    from sslrun.evaluation.context import Context


@dataclass
class KnnConfig(EncodingConfig):
    k: int = setting("This many nearest training images vote, by cosine similarity.", EvalConfig.k, at_least=1)
    temperature: float = setting(
        "A neighbour's vote weighs exp(similarity / temperature).", EvalConfig.temperature, above=0
    )


class Knn(EvalProtocol):
    Config = KnnConfig
    config: KnnConfig

    def run(self, context: "Context") -> Scores:
        from sslrun.evaluation.neighbours import knn_scores, multi_label_knn_scores

        context.require_classes("knn")
        train = context.labelled("train")
        test = context.labelled("val")
        k = min(self.config.k, len(train.labels))
        if k < self.config.k:
            context.warn(f"eval.k={self.config.k} is more than the {k} training images, so all of them vote.")
        score = multi_label_knn_scores if context.multi_label else knn_scores
        return context.on_first_rank(
            "Voting", lambda advance: score(train, test, k, self.config.temperature, advance) | {"k": k}
        )

    def table(self, scores: Scores) -> str:
        return aligned([*accuracy_rows(scores), ["k", f"{scores['k']:,}"]])
