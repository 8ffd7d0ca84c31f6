"""The keys of the `teacher` section."""

from dataclasses import dataclass
from typing import Any

from sslrun.errors import UserError
from sslrun.settings import Section, setting


@dataclass
class TeacherConfig(Section):
    """A run compares its teacher by a checksum and not by the keys that locate it, so the teacher may move."""

    weights: str | None = setting(
        "The frozen teacher of `loss=distill` comes from here: anything that `model.weights` reads, or a run.",
        None,
        text=True,
        operational=True,
    )
    model: dict[str, Any] | None = setting(
        "The teacher's architecture has these keys of `model`, where it does not follow from its weights. "
        "Give each directly under `teacher`, as teacher.heads=12.",
        None,
        operational=True,
    )
    size: int | None = setting(
        "The teacher sees each view at this side, in pixels; null is the size that its weights come with.",
        None,
        at_least=8,
        at_most=4096,
    )
    mean: list[float] | None = setting(
        "This mean is subtracted from the teacher's input in [0, 1]; null is the one that its weights come with.", None
    )
    std: list[float] | None = setting(
        "The teacher's input is divided by this standard deviation; null is the one that its weights come with.",
        None,
        above=0,
    )
    cache_views: int = setting(
        "The teacher's outputs for this many fixed views of each image are computed once and kept on disk; "
        "0 runs the teacher in each step.",
        0,
        at_least=0,
        at_most=64,
    )
    cache_dir: str | None = setting(
        "The teacher's cache lies in this folder, which all ranks must see and any runs may share; "
        "null is sslrun/teacher in the user's cache folder.",
        None,
        operational=True,
        path=True,
    )

    def check(self, loss: str, is_needed: bool) -> None:
        if is_needed and not self.weights:
            raise UserError(
                f"loss={loss} learns from a teacher, and teacher.weights is not set.\n"
                "Add teacher.weights=hf://facebook/dinov2-small, or a weights file, or the folder of a run."
            )
        if self.weights and not is_needed:
            raise UserError(
                f"teacher.weights is set, but loss={loss} has no use for a frozen teacher.\n"
                "Add loss=distill. To start from these weights, give them as model.weights."
            )
