"""The keys of the `adapt` section."""

from dataclasses import dataclass

from sslrun.errors import UserError
from sslrun.settings import Section, setting

NONE = "none"


@dataclass
class AdaptConfig(Section):
    # A stored config without this section is from a release that did not adapt, so here the default is `none`.
    name: str = setting(
        "This decides what a run with `model.weights` trains, and `adapt=NAME` sets it. `train` takes `auto` unless "
        "told otherwise, and `none` is the method's schedule for random weights.",
        NONE,
        choices=("auto", NONE, "full", "last_blocks", "lora"),
    )
    blocks: int | None = setting(
        "Only this many of the backbone's last blocks train, or get LoRA's adapters; null is a quarter of them "
        "for `last_blocks` and all for `lora`.",
        None,
        at_least=1,
    )
    first_layer: bool | None = setting(
        "The backbone's first layer trains too, however much else is frozen; null does so if RGB weights start a "
        "backbone with another number of channels.",
        None,
    )
    first_layer_lr_factor: float | None = setting(
        "With `adapt.first_layer`, its filters get the learning rate multiplied by this factor and by no other; null "
        "takes one in proportion to the size of their weights.",
        None,
        at_least=0,
    )
    rank: int = setting("LoRA adds a product of two matrices of this rank to each weight.", 8, at_least=1)
    alpha: float = setting("LoRA's product is multiplied by this value over `adapt.rank`.", 16.0, above=0)
    head_warmup_fraction: float = setting(
        "The method's heads train alone during this share of the steps. The backbone's own schedule begins after it.",
        0.1,
        at_least=0,
        below=1,
    )
    head_lr_factor: float = setting(
        "The method's heads, which start at random, get the backbone's learning rate multiplied by this factor.",
        10.0,
        above=0,
    )
    anchor: float = setting(
        "The loss for leaving the starting network's features has this weight; higher is safer, and 0 leaves it out.",
        1.0,
        at_least=0,
    )
    anchor_feature_weight: float = setting(
        "Within the anchor's loss, the image's feature has this weight, and the relations between patches have 1.",
        1.0,
        at_least=0,
    )
    update_batch_norm: bool = setting(
        "BatchNorm in the blocks that train learns the statistics of the new images. In frozen blocks it never does.",
        False,
    )
    least_steps: int | None = setting(
        "A schedule of `train.epochs` is stretched to at least this many steps; null leaves it.", None, at_least=1
    )
    most_steps: int | None = setting(
        "A schedule of `train.epochs` is cut to at most this many steps; null leaves it.", None, at_least=1
    )

    @property
    def enabled(self) -> bool:
        return self.name != NONE

    def check(self, has_weights: bool) -> None:
        if self.enabled and not has_weights:
            raise UserError(
                f"adapt={self.name} adapts a trained network, and model.weights is not set.\n"
                "Add model.weights=hf://facebook/dinov2-small or other weights, or leave out adapt."
            )
        if self.blocks is not None and self.name not in ("last_blocks", "lora"):
            raise UserError(
                f"adapt.blocks has no meaning with adapt={self.name}.\n"
                "It goes with model.weights, and adapt=last_blocks or adapt=lora."
            )
        if self.rank != AdaptConfig.rank and self.name != "lora":
            raise UserError(f"adapt.rank has no meaning with adapt={self.name}.\nAdd adapt=lora.")

    @property
    def structure(self) -> tuple[object, ...]:
        """Return what decides the tensors in a checkpoint."""
        return self.name, self.blocks, self.rank, bool(self.anchor), bool(self.first_layer)

    def bounded_steps(self, steps: int) -> int:
        """Return the length of a schedule whose epochs take `steps`."""
        if self.least_steps is not None:
            steps = max(steps, self.least_steps)
        if self.most_steps is not None:
            steps = min(steps, self.most_steps)
        return steps
