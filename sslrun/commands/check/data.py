"""The first half of `sslrun check`: the images, and a picture of their views."""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from sslrun.commands.check.decoded_sample import DecodedSample, decode_sample
from sslrun.commands.train.plan import Plan
from sslrun.config.schema import Config
from sslrun.data.bands.describe import describe_bands
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.loading.loader import Loader
from sslrun.data.loading.unreadable import too_many_unreadable
from sslrun.data.sampler import Samples, StepSampler
from sslrun.data.source import Source
from sslrun.data.subset import class_sizes
from sslrun.errors import UserError
from sslrun.runtime.precision import Precision

log = logging.getLogger(__name__)

_LISTED = 100
_PICTURED = 8
_GAP = 4


@dataclass
class DataFindings:
    start_up_s: float
    """The time for the imports, the index, and decoding a small data set into memory."""
    shorter_side: int = 0
    advice: list[str] = field(default_factory=list)


def examine_data(plan: Plan, images: int | None, picture: str | None, report: bool) -> DataFindings:
    """Load the data, and look at it if this rank is to `report`. Raise what would stop the training."""
    # Up to here this process has done what `train` does first.
    start = time.perf_counter() - time.process_time()
    errors: list[UserError | None] = []
    try:
        plan.load_small_data()
    except UserError as error:  # The list of bad files comes first.
        errors.append(error)
    findings = DataFindings(time.perf_counter() - start, advice=list(plan.warnings))
    if not report:
        return findings
    log.info("Data")
    config = plan.config
    for role, source in (("training", plan.splits.train), ("validation", plan.splits.val)):
        if source is None:
            findings.advice.append(
                "There are no validation images. With data.val_path, kNN accuracy on them shows whether training works."
            )
            continue
        found = decode_sample(source, images, config.data.workers, PixelFormat.of(config.data))
        _describe(role, source, found, listed=None if images is None else _LISTED)
        findings.advice += _advice(role, source, found, config.data.max_bad_fraction)
        errors.append(_too_many(source, found, config.data.max_bad_fraction))
        if role == "training" and len(found.shorter_sides):
            findings.shorter_side = int(np.median(found.shorter_sides))
    for line in describe_bands(config.data):
        log.info(f"  {line}")
    for problem in errors:
        if problem is not None:
            raise problem
    if picture:
        picture = _outside_the_data(picture, config)
        try:
            _views_picture(config, plan.splits.train).save(picture, "PNG")
            log.info(f"  views: {picture!r} shows {_PICTURED} images at most, each above its views")
        except OSError as failure:
            findings.advice.append(
                f"The views could not be saved as {picture!r}: {failure.strerror}. Set out=FILE.png."
            )
    log.info("")
    return findings


def _outside_the_data(picture: str, config: Config) -> str:
    """Return the picture's path, as a hidden file if it would otherwise become one of the images."""
    path = Path(picture)
    if config.data.name == "folder":
        for folder in (config.data.path, config.data.val_path):
            if folder and path.resolve().is_relative_to(Path(folder).resolve()):
                return str(path.with_name("." + path.name.lstrip(".")))
    return picture


def _describe(role: str, source: Source, found: DecodedSample, listed: int | None) -> None:
    log.info(f"  {role}: {len(source):,} images {_classes(source)}")
    decoded = "all"
    if found.decoded < len(source):
        decoded = f"a sample of {found.decoded:,}"
    sides = ""
    if len(found.shorter_sides):
        sides = f"; shorter sides of {_span(found.shorter_sides)} pixels"
    log.info(f"    decoded {decoded}: {len(found.unreadable):,} unreadable{sides}")
    for index, reason in list(found.unreadable.items())[:listed]:
        # Quoted, so that no file's name can pass for a line of the report or steer the terminal.
        log.info(f"      {source.name(index)!r}: {' '.join(reason.split())}")
    if listed and len(found.unreadable) > listed:
        log.info(f"      and {len(found.unreadable) - listed:,} more, which check.images=all lists")


def _classes(source: Source) -> str:
    """Describe how the images are spread over the classes."""
    sizes = class_sizes(source)
    sizes = sizes[sizes > 0]
    if not len(sizes):
        return "without labels"
    text = f"in {len(sizes):,} classes of {_span(sizes)}"
    unlabelled = len(source) - sizes.sum()
    if source.label_sets is not None:
        text += f", with {sizes.sum() / len(source):.2f} labels an image"
        unlabelled = np.count_nonzero(~source.label_sets.any(axis=1))
    if unlabelled:
        text += f", {unlabelled:,} of them without a label"
    return text


def _span(values: np.ndarray) -> str:
    if values.min() == values.max():
        return f"{values.min():,}"
    return f"{values.min():,} to {values.max():,}"


def _too_many(source: Source, found: DecodedSample, limit: float) -> UserError | None:
    error = too_many_unreadable(source, found.unreadable, limit)
    if error:
        return error
    if found.decoded < len(source) and found.surely_exceeds(limit):
        return UserError(
            f"{len(found.unreadable):,} of {found.decoded:,} sampled images are unreadable, more than "
            f"data.max_bad_fraction={limit} allows.\nRepair or remove them, or raise the limit. "
            "check.images=all lists every one."
        )
    return None


def _advice(role: str, source: Source, found: DecodedSample, limit: float) -> list[str]:
    advice = []
    if len(found.unreadable) > limit * found.decoded:
        advice.append(f"The {role} sample is above data.max_bad_fraction={limit}. Make sure with check.images=all.")
    elif found.unreadable:
        fate = "replaced by others" if role == "training" else "left out"
        rest = ""
        if found.decoded < len(source):
            rest = " check.images=all finds the rest."
        advice.append(f"The unreadable {role} images will be {fate}, and listed in skipped.tsv.{rest}")
    if found.dark > found.decoded / 10:
        advice.append(
            f"{found.dark / found.decoded:.0%} of the {role} images are almost black. "
            "If they hold 12-bit values in 16-bit files, data.channels=all keeps their depth."
        )
    return advice


def _views_picture(config: Config, source: Source) -> Image.Image:
    """Return a picture with a column for each image: its centre crop, then the views that the first step gets."""
    loader = Loader(source, config.data, config.views, Precision("fp32", torch.device("cpu")), workers=0)
    batch = next(loader.augmented(StepSampler(len(source), min(_PICTURED, len(source)), config.seed), [0], True))
    plain = next(loader.centered({0: Samples(batch.indices, batch.keys)}, [0]))
    side = min(max(config.data.size, 96), 224)
    rows = [(view, min(side, side * view.shape[-1] // config.data.size)) for view in (*plain.views, *batch.views)]
    size = (len(batch) * (side + _GAP) + _GAP, sum(length + _GAP for _, length in rows) + _GAP)
    sheet = Image.new("RGB", size, "white")
    top = _GAP
    for view, length in rows:
        tiles = loader.augmenter.pictures(view).mul(255).round().to(torch.uint8).permute(0, 2, 3, 1).numpy()
        for column, pixels in enumerate(tiles):
            tile = Image.fromarray(pixels).resize((length, length), Image.Resampling.NEAREST)
            sheet.paste(tile, (column * (side + _GAP) + _GAP, top))
        top += length + _GAP
    return sheet
