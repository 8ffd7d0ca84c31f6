"""Declares the `eval` keys of a training, which govern its validation."""

import math
from dataclasses import dataclass

from sslrun.settings import Section, setting


@dataclass
class EvalConfig(Section):
    every_steps: int | None = setting(
        "Validate and measure health at multiples of this step, besides the first and the last; null is each fifth "
        "of the run, in whole epochs; 0 is never.",
        None,
        at_least=0,
        operational=True,
    )
    batch_size: int = setting(
        "A validation batch has this many images, on which `val/loss` depends.", 256, at_least=2, operational=True
    )
    bank_size: int = setting(
        "Validation's kNN compares with at most this many training images.", 50_000, at_least=1, operational=True
    )
    k: int = setting(
        "This many nearest training images vote in validation's kNN, by cosine similarity.",
        20,
        at_least=1,
        operational=True,
    )
    temperature: float = setting(
        "In validation's kNN, a neighbour's vote weighs exp(similarity / temperature).", 0.07, above=0, operational=True
    )
    mask_images: int = setting(
        "With masks, `val/miou` uses at most this many training images and as many validation images.",
        256,
        at_least=1,
        operational=True,
    )
    patch_bank_size: int = setting(
        "With masks, `val/miou` compares with at most this many patches of the training images.",
        50_000,
        at_least=1,
        operational=True,
    )
    ignore_index: int | None = setting(
        "Pixels with this value in their mask do not count in `val/miou`; with null, all do.", 255, operational=True
    )

    def interval(self, total_steps: int, steps_per_epoch: int) -> int:
        return self.every_steps or steps_per_epoch * math.ceil(total_steps / steps_per_epoch / 5)
