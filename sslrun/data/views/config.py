"""The keys under `views`."""

from dataclasses import dataclass

from sslrun.settings import Section, probability, setting


@dataclass
class ViewsConfig(Section):
    """Global views come first. In a list with one entry a view, the last entry serves the remaining views."""

    global_count: int = setting("Each image gives this many global views, of `data.size` pixels.", 2, at_least=1)
    global_scale: list[float] = setting(
        "A global view covers a share of the image's area from this range.",
        [0.08, 1.0],
        interval=True,
        above=0,
        at_most=1,
    )
    stages: list[int] | None = setting(
        "Global views have these sides in successive, equally long parts of the training, and local views follow in "
        "proportion; null is `data.size` throughout. Validation always uses `data.size`.",
        None,
        at_least=8,
        at_most=4096,
    )
    local_count: int = setting("Each image gives this many small, local views besides its global ones.", 0, at_least=0)
    local_size: int | None = setting(
        "Sets the side of the local views, in pixels; null is 3/7 of `data.size`.", None, at_least=4
    )
    local_scale: list[float] = setting(
        "A local view covers a share of the image's area from this range.",
        [0.05, 0.14],
        interval=True,
        above=0,
        at_most=1,
    )
    ratio: list[float] = setting(
        "A crop's aspect ratio, width over height, is drawn from this range.", [3 / 4, 4 / 3], interval=True, above=0
    )
    flip_p: float = probability("A view is flipped from left to right with this probability.", 0.5)
    jitter_p: float = probability(
        "With this probability a view gets colour jitter: brightness, contrast, saturation and hue, in random order.",
        0.8,
    )
    brightness: float = setting(
        "Colour jitter scales brightness by a factor within this distance of 1.", 0.4, at_least=0
    )
    contrast: float = setting("Colour jitter scales contrast by a factor within this distance of 1.", 0.4, at_least=0)
    saturation: float = setting(
        "Colour jitter scales saturation by a factor within this distance of 1.", 0.4, at_least=0
    )
    hue: float = setting(
        "Colour jitter shifts the hue by at most this share of the colour circle.", 0.1, at_least=0, at_most=0.5
    )
    grayscale_p: float = probability("A view is turned to greyscale with this probability.", 0.2)
    blur_p: list[float] = probability(
        "A view gets Gaussian blur with this probability. The list has one entry a view, and the last serves the rest.",
        [0.0],
    )
    blur_sigma: list[float] = setting(
        "The Gaussian blur's standard deviation, in pixels, is drawn from this range.",
        [0.1, 2.0],
        interval=True,
        above=0,
        at_most=100,
    )
    solarize_p: list[float] = probability(
        "A view is solarized, which inverts its values from 0.5 up, with this probability. The list has one entry a "
        "view, and the last serves the rest.",
        [0.0],
    )
    vertical_flip_p: float = probability(
        "A view is flipped from top to bottom with this probability, which suits overhead and microscope images.", 0.0
    )
    quarter_turn_p: float = probability(
        "A view is turned by a quarter with this probability. At 0.5, with both flips at 0.5, all eight orientations "
        "are equally likely.",
        0.0,
    )
    channel_jitter: float = setting(
        "For deep or multi-band images, jitter also scales each channel's own brightness and contrast, by factors "
        "within this distance of 1.",
        0.1,
        at_least=0,
        at_most=1,
    )
    channel_drop_p: float = probability(
        "For multi-band images, jitter replaces each channel by its `data.mean` with this probability. At least one "
        "channel stays.",
        0.1,
    )
    rand_augment: float | None = setting(
        "Each view gets RandAugment of this magnitude, from 0 to 10, as timm's `rand-m9-mstd0.5-inc1` does for 9; "
        "null leaves it out. Deep and multi-band images get only its geometric operations.",
        None,
        at_least=0,
        at_most=10,
    )
    erase_p: float = probability("Random erasing fills a box of a view with noise with this probability.", 0.0)
    interpolation: str = setting(
        "The views of training are resized with this filter, and with antialiasing.",
        "bilinear",
        choices=("bilinear", "bicubic"),
    )

    @property
    def count(self) -> int:
        return self.global_count + self.local_count

    def sizes(self, size: int, stage: int | None = None) -> list[int]:
        """Return each view's side, given `data.size` and perhaps the global side of one of the stages."""
        local_size = self.local_size or round(size * 3 / 7)
        side = stage or size
        return [side] * self.global_count + [max(4, round(local_size * side / size))] * self.local_count

    def all_sizes(self, size: int) -> set[int]:
        """Return every side that a view has at some time in a run."""
        return {side for stage in (size, *(self.stages or ())) for side in self.sizes(size, stage)}

    def stage(self, step: int, total_steps: int) -> int | None:
        """Return the side of the global views at this step, or None without `views.stages`."""
        if not self.stages:
            return None
        return self.stages[step * len(self.stages) // total_steps]

    def scale(self, view: int) -> list[float]:
        return self.global_scale if view < self.global_count else self.local_scale
