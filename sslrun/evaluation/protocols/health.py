"""`eval=health` measures how many dimensions the features use, which needs no labels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sslrun.evaluation.headline import Headline
from sslrun.evaluation.protocols.base import EvalProtocol, Scores, SplitConfig
from sslrun.evaluation.tables import aligned
from sslrun.settings import setting

if TYPE_CHECKING:
    from sslrun.evaluation.context import Context


@dataclass
class HealthConfig(SplitConfig):
    images: int = setting("Health is measured on at most this many images, which the seed chooses.", 50_000, at_least=2)


class Health(EvalProtocol):
    Config = HealthConfig
    config: HealthConfig
    headline = Headline("rankme", "RankMe")

    def run(self, context: "Context") -> Scores:
        from sslrun.data.subset import sample_of
        from sslrun.evaluation.health import health, spectrum
        from sslrun.seeding import Stream

        available = len(context.source(self.config.split))
        chosen = sample_of(available, self.config.images, context.seed, Stream.EVALUATION)
        features = context.encode(self.config.split, chosen).features.to(context.encoder.precision.device)
        width = context.encoder.width
        if len(features) < width:
            context.warn(f"RankMe cannot pass the {len(features)} images, though there are {width} features.")
        return context.on_first_rank(
            "Measuring", lambda _: health(features) | {"dimensions": width, "spectrum": spectrum(features).tolist()}
        )

    def table(self, scores: Scores) -> str:
        rows = [
            ["RankMe", f"{scores['rankme']:.2f}"],
            ["spread", f"{scores['spread']:.3g}"],
            ["directions for 90% of the variance", f"{scores['directions']:,}"],
            ["dimensions", f"{scores['dimensions']:,}"],
        ]
        return aligned(rows)
