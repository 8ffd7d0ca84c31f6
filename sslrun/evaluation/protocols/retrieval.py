"""`eval=retrieval` ranks the training images for each query, and measures how early its class comes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sslrun.evaluation.headline import MAP
from sslrun.evaluation.protocols.base import EncodingConfig, EvalProtocol, Scores
from sslrun.evaluation.tables import aligned
from sslrun.settings import setting

if TYPE_CHECKING:
    from sslrun.evaluation.context import Context


@dataclass
class RetrievalConfig(EncodingConfig):
    recall_at: list[int] = setting("Retrieval reports recall@k for each of these k.", [1, 5, 10], at_least=1)


class Retrieval(EvalProtocol):
    Config = RetrievalConfig
    config: RetrievalConfig
    headline = MAP

    def run(self, context: "Context") -> Scores:
        from sslrun.evaluation.ranking import retrieval_scores

        context.require_one_label("retrieval")
        context.require_classes("retrieval", needs_val=False)
        gallery = context.labelled("train")
        queries = None
        if context.splits.val is not None:
            queries = context.labelled("val")
        scores = context.on_first_rank(
            "Ranking", lambda advance: retrieval_scores(gallery, queries, self.config.recall_at, advance)
        )
        left_out = len((queries or gallery).labels) - scores.get("queries", 0)
        if left_out:
            context.warn(f"Left out {left_out:,} of the queries: they have no other image of their class to find.")
        return scores

    def table(self, scores: Scores) -> str:
        rows = [[f"recall@{k} %", f"{scores[f'recall_at_{k}']:.2f}"] for k in sorted(set(self.config.recall_at))]
        rows.append(["mAP %", f"{scores['map']:.2f}"])
        rows.append(["queries", f"{scores['queries']:,}"])
        return aligned(rows)
