"""`eval=linear` trains a linear classifier on the frozen features, and chooses its rate on held-out images."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from sslrun.errors import UserError
from sslrun.evaluation.headline import headline_of
from sslrun.evaluation.protocols.base import EncodingConfig, EvalProtocol, Scores
from sslrun.evaluation.tables import accuracy_rows, aligned
from sslrun.settings import setting

if TYPE_CHECKING:
    from sslrun.evaluation.context import Context


@dataclass
class LinearConfig(EncodingConfig):
    takes_views: ClassVar[bool] = True

    lrs: list[float] = setting(
        "The linear probe tries all these peak learning rates in one pass.",
        [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0],
        above=0,
    )
    augment: bool = setting(
        "The linear probe encodes fresh `views` in each epoch, instead of centre crops once.", False
    )
    epochs: int | None = setting(
        "The linear probe trains for this many epochs; null is 30, or 500 steps if that is more.", None, at_least=1
    )
    probe_batch_size: int = setting("A step of the linear probe takes at most this many images.", 1024, at_least=1)
    weight_decay: float | None = setting(
        "The linear probe's weights on standardised features decay by this; null is 1 over the number of training "
        "images, which is scikit-learn's C=1.",
        None,
        at_least=0,
    )
    held_out: float = setting(
        "The linear probe's rate is chosen on this share of each training class.", 0.1, above=0, below=1
    )
    last_blocks: int | None = setting(
        "The linear probe takes the class tokens of this many last blocks of a ViT, side by side; null takes the "
        "network's own features.",
        None,
        at_least=1,
    )
    patch_mean: bool = setting(
        "The linear probe takes the mean of a ViT's last patch tokens besides its class tokens.", False
    )

    def uses_views(self) -> bool:
        return self.augment

    def check(self, typed_keys: Sequence[str]) -> None:
        for key in typed_keys:
            if key.startswith("views.") and not self.augment:
                raise UserError(f"{key} has no effect on cached features.\nAdd eval.augment=true.")


class Linear(EvalProtocol):
    Config = LinearConfig
    config: LinearConfig

    def run(self, context: "Context") -> Scores:
        from sslrun.evaluation.linear_probe import augmented_scores, linear_scores

        context.require_classes("linear")
        if self.config.last_blocks or self.config.patch_mean:
            self._switch_to_tokens(context)
        centered = context.encode("train", context.with_labels("train"))
        train = context.label("train", centered)
        test = context.labelled("val")
        if self.config.augment:
            scores = augmented_scores(context, centered.indices, train, test, self.config)
        else:
            scores = context.on_first_rank(
                "Probing", lambda advance: linear_scores(train, test, self.config, context.seed, advance)
            )
        if len(self.config.lrs) > 1 and scores.get("lr") == max(self.config.lrs):
            rates = sorted(scores["rates"], key=lambda rate: rate["lr"])
            key = f"held_out_{headline_of(scores, self.headline).key}"
            if rates[-1][key] > rates[-2][key] + 1:
                context.warn(
                    "The highest of eval.lrs did clearly best. A higher rate or more eval.epochs may do better."
                )
        return scores | {"dimensions": context.encoder.width}

    def _switch_to_tokens(self, context: "Context") -> None:
        from sslrun.evaluation.tokens import BlockTokens

        encoder = context.encoder
        tokens = BlockTokens(encoder.network, self.config.last_blocks or 1, self.config.patch_mean)
        context.encoder = dataclasses.replace(encoder, network=tokens, width=tokens.width)

    def table(self, scores: Scores) -> str:
        choice = [["lr", f"{scores['lr']:.3g}"], ["held-out images", f"{scores['held_out_images']:,}"]]
        summary = aligned(accuracy_rows(scores) + choice)
        if not scores["rates"]:
            return summary
        headline = headline_of(scores, self.headline)
        rows = [["lr", f"held-out {headline.title}", "held-out loss"]]
        for rate in scores["rates"]:
            loss = "diverged"
            if rate["held_out_loss"] is not None:
                loss = f"{rate['held_out_loss']:.3g}"
            rows.append([f"{rate['lr']:.3g}", f"{rate['held_out_' + headline.key]:.2f}", loss])
        return f"{aligned(rows)}\n\n{summary}"
