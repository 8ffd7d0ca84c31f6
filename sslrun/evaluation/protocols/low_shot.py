"""`eval=low_shot` fits classifiers to a few labelled images of each class, over several draws."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sslrun.errors import UserError
from sslrun.evaluation.headline import MAP, TOP1
from sslrun.evaluation.protocols.base import EncodingConfig, EvalProtocol, Scores
from sslrun.evaluation.tables import aligned
from sslrun.settings import setting

if TYPE_CHECKING:
    from sslrun.evaluation.context import Context


@dataclass
class LowShotConfig(EncodingConfig):
    shots: list[int] = setting(
        "A classifier is fitted to each of these numbers of images a class.", [1, 2, 4, 8, 16], at_least=1
    )
    seeds: int = setting("The low-shot training images are drawn this many times.", 5, at_least=1, at_most=1000)
    classifier: str = setting(
        "This chooses the low-shot classifier; `svm` is VISSL's protocol.", "logistic", choices=("logistic", "svm")
    )
    costs: list[float] | None = setting(
        "The low-shot classifier tries these weights C of its loss against its penalty; null is 10 for `logistic`, "
        "and 0.01, 0.1, 1 and 10 for `svm`.",
        None,
        above=0,
    )

    @property
    def rising_costs(self) -> list[float]:
        if self.costs:
            return sorted(set(self.costs))
        if self.classifier == "svm":
            return [0.01, 0.1, 1.0, 10.0]
        return [10.0]


class LowShot(EvalProtocol):
    Config = LowShotConfig
    config: LowShotConfig

    def run(self, context: "Context") -> Scores:
        context.require_classes("low_shot")
        if context.multi_label:
            return self._with_several_labels(context)
        return self._with_one_label(context)

    def _with_one_label(self, context: "Context") -> Scores:
        import numpy as np

        from sslrun.evaluation.few_shot import draws, low_shot_scores
        from sslrun.runtime import comm

        config = self.config
        indices = context.with_labels("train")
        labels = context.splits.train.labels[indices]
        places = draws(labels, config.seeds, context.seed)
        # Only the images of some draw are encoded, which of a large set is a small part.
        drawn = context.encode("train", indices[(places < max(config.shots)).any(axis=0)])
        places = places[:, np.searchsorted(indices, drawn.indices)]
        train = context.label("train", drawn)
        test = context.labelled("val")
        self._warn_of_small_classes(context, np.unique(labels, return_counts=True)[1].tolist())
        if len(config.rising_costs) > 1:
            context.warn("As in VISSL, the best of eval.costs is chosen on the validation images, which flatters it.")
        if comm.rank() == 0 and not (places < min(config.shots)).any(axis=1).all():
            raise UserError("No image of one draw is readable.\nRepair the images, or raise eval.shots.")
        return context.on_first_rank(
            "Fitting",
            lambda advance: low_shot_scores(
                train, places, test, config.shots, config.classifier, config.rising_costs, advance
            ),
        )

    def _with_several_labels(self, context: "Context") -> Scores:
        import numpy as np

        from sslrun.evaluation.few_shot_multi_label import ClassDraws, multi_label_scores
        from sslrun.evaluation.multi_label import PRESENT, targets_of

        config = self.config
        indices = context.with_labels("train")
        targets = targets_of(context.splits.train, indices)
        draws = ClassDraws.of(targets, config.seeds, context.seed, chooses_cost=len(config.rising_costs) > 1)
        drawn = context.encode("train", indices[draws.needed(max(config.shots))])
        draws = draws.take(np.searchsorted(indices, drawn.indices))
        train = context.label("train", drawn)
        test = context.labelled("val")
        self._warn_of_small_classes(context, (targets == PRESENT).sum(axis=0).tolist())
        return context.on_first_rank(
            "Fitting",
            lambda advance: multi_label_scores(
                train, draws, test, config.shots, config.classifier, config.rising_costs, advance
            ),
        )

    def _warn_of_small_classes(self, context: "Context", sizes: list[int]) -> None:
        most = max(self.config.shots)
        too_small = sum(size < most for size in sizes)
        if too_small:
            context.warn(
                f"{too_small} of {len(sizes)} classes have fewer than {most} training images, "
                f"the smallest {min(sizes)}. A class gives all that it has when eval.shots asks for more."
            )

    def table(self, scores: Scores) -> str:
        columns = [column for column in (TOP1, MAP) if column.key in scores]
        rows = [["shots", *(column.title for column in columns), "cost"]]
        for row in scores["by_shots"]:
            figures = [f"{row[key]:.2f} +- {row[key + '_std']:.2f}" for key, _ in columns]
            rows.append([str(row["shots"]), *figures, f"{row['cost']:g}"])
        return aligned(rows)
