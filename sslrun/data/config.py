from dataclasses import dataclass

from sslrun.errors import UserError
from sslrun.settings import probability, setting

SMALL_IMAGE_SIDE = 64
"""Up to this `data.size`, stems, views and optimizers default to their small-image settings."""


@dataclass
class DataConfig:
    name: str = setting("The kind of source; `data=NAME` sets it.", "demo", choices=("demo", "folder"))
    path: str | None = setting("Training images.", None, operational=True, path=True)
    val_path: str | None = setting(
        "Validation images; without them nothing is validated.", None, operational=True, path=True
    )
    fraction: float = setting(
        "Use this share of the training images: of each class, and at least one.", 1.0, above=0, at_most=1
    )
    fraction_seed: int = setting("Chooses them, whatever `seed` is.", 0, at_least=0, below=2**63)
    size: int = setting("Side of the global views in pixels.", 224, at_least=8, at_most=4096)
    mean: list[float] = setting("Subtracted from RGB values in [0, 1].", [0.485, 0.456, 0.406], length=3)
    std: list[float] = setting("Divides them afterwards.", [0.229, 0.224, 0.225], length=3, above=0)
    workers: int | None = setting(
        "Loader processes for each rank; null chooses from the cores.", None, at_least=0, operational=True
    )
    max_bad_fraction: float = setting(
        "Share of unreadable images that is tolerated.", 0.01, at_least=0, below=1, operational=True
    )
    cache_mb: int = setting(
        "A source that fits in this many MiB when decoded is kept in memory.",
        1024,
        at_least=0,
        operational=True,
    )

    def check(self) -> None:
        if self.name == "demo" and (self.path or self.val_path):
            key = "data.path" if self.path else "data.val_path"
            raise UserError(f"{key} is set, but data=demo uses the embedded images.\nAdd data=folder.")
        if self.name != "demo" and self.path is None:
            raise UserError(f"data={self.name} needs data.path=FOLDER.")


@dataclass
class ViewsConfig:
    """Global views come first. In a list with one entry a view, the last entry serves the remaining views."""

    global_count: int = setting("Views of `data.size` pixels.", 2, at_least=1)
    global_scale: list[float] = setting(
        "Share of the image's area in a global view.", [0.08, 1.0], interval=True, above=0, at_most=1
    )
    stages: list[int] | None = setting(
        "Sides of the global views in successive, equally long parts of the training, which local views follow in "
        "proportion; null is `data.size` throughout. Validation always uses `data.size`.",
        None,
        at_least=8,
        at_most=4096,
    )
    local_count: int = setting("Further, smaller views.", 0, at_least=0)
    local_size: int | None = setting("Their side in pixels; null is 3/7 of `data.size`.", None, at_least=4)
    local_scale: list[float] = setting(
        "Share of the image's area in a local view.", [0.05, 0.14], interval=True, above=0, at_most=1
    )
    ratio: list[float] = setting("Width over height of a crop.", [3 / 4, 4 / 3], interval=True, above=0)
    flip_p: float = probability("Chance of a left-right flip.", 0.5)
    jitter_p: float = probability("Chance of colour jitter: the next four, in random order.", 0.8)
    brightness: float = setting("Largest change of the brightness factor.", 0.4, at_least=0)
    contrast: float = setting("Largest change of the contrast factor.", 0.4, at_least=0)
    saturation: float = setting("Largest change of the saturation factor.", 0.4, at_least=0)
    hue: float = setting("Largest hue shift, in turns.", 0.1, at_least=0, at_most=0.5)
    grayscale_p: float = probability("Chance of dropping the colour.", 0.2)
    blur_p: list[float] = probability("Chance of Gaussian blur, one entry a view.", [0.0])
    blur_sigma: list[float] = setting(
        "Its standard deviation in pixels.", [0.1, 2.0], interval=True, above=0, at_most=100
    )
    solarize_p: list[float] = probability("Chance of inverting values from 0.5 up, one entry a view.", [0.0])

    @property
    def count(self) -> int:
        return self.global_count + self.local_count

    def sizes(self, size: int, stage: int | None = None) -> list[int]:
        """Each view's side, given `data.size`, and in one of the stages their global side."""
        local_size = self.local_size or round(size * 3 / 7)
        side = stage or size
        return [side] * self.global_count + [max(4, round(local_size * side / size))] * self.local_count

    def all_sizes(self, size: int) -> set[int]:
        return {side for stage in (size, *(self.stages or ())) for side in self.sizes(size, stage)}

    def stage(self, step: int, total_steps: int) -> int | None:
        return self.stages[step * len(self.stages) // total_steps] if self.stages else None

    def scale(self, view: int) -> list[float]:
        return self.global_scale if view < self.global_count else self.local_scale
