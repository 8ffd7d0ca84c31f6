"""The images of a run: opened, compared with its checkpoint's, held in memory if they are few, and given loaders."""

import dataclasses
from typing import Any

from sslrun.checkpoint.manifest import Manifest
from sslrun.config.schema import Config
from sslrun.data.bands.settle import settle_bands
from sslrun.data.config import DataConfig
from sslrun.data.datasets import NO_DATASETS, Datasets
from sslrun.data.fingerprint import fingerprint, same_data
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.in_memory import CachedSource, sample_shapes
from sslrun.data.index.labels import with_a_class_for_every_number
from sslrun.data.loading.loader import Loader, default_workers
from sslrun.data.loading.unreadable import too_many_unreadable
from sslrun.data.overlap.outcome import recorded
from sslrun.data.source import Source, UnreadableImage
from sslrun.data.splits import Splits, current_listing, held_out, open_sources, read_listing
from sslrun.data.views.crops import pixel_bytes
from sslrun.errors import UserError
from sslrun.models.config import RGB
from sslrun.run_folder import RunFolder, index_name
from sslrun.runtime import comm
from sslrun.runtime.precision import Precision
from sslrun.settings import frozen_copy


def open_data(
    config: Config, folder: RunFolder, previous: Manifest | None, datasets: Datasets = NO_DATASETS
) -> tuple[Splits, dict[str, Any], bool]:
    """Return the images, their description for the manifest, and whether they are the previous checkpoint's."""
    if previous and previous["config"]["data"]["name"] == "python":
        _require_the_dataset(config, datasets)
    splits, data, same = _opened(config, folder, previous, datasets)
    if len(splits.overlap.left_out) and len(splits.train) < config.train.batch_size:
        raise UserError(
            f"{splits.overlap.warnings[0]} That leaves {len(splits.train):,}, fewer than "
            f"train.batch_size={config.train.batch_size}.\nLower train.batch_size, or hold fewer images out."
        )
    splits.warnings += splits.overlap.warnings
    return splits, data, same


def _opened(
    config: Config, folder: RunFolder, previous: Manifest | None, datasets: Datasets
) -> tuple[Splits, dict[str, Any], bool]:
    before = previous["data"] if previous else {}
    if "digest" in before and "classes" not in before and datasets.train is not None:
        # The first releases made a class of each number up to the largest label, and did not record how many.
        datasets = dataclasses.replace(datasets, train=with_a_class_for_every_number(datasets.train))
    stored = None
    if before.get("index"):
        stored = folder.stored_index(before["index"])
    if previous and stored and not config.run.accept_changes:
        sources = open_sources(config.data, stored, datasets)
        splits = _as_before(sources, config.data, previous) if sources.listing == stored else None
        if splits:
            # Listing a large folder again would delay every restart.
            if config.data.name != "folder" or config.data.path != previous["config"]["data"]["path"]:
                splits.warnings += _departures(config.data, stored)
            return splits, before, True
    sources = open_sources(config.data, datasets=datasets)
    for key, source in (("data.path", sources.train), ("data.val_path", sources.val)):
        if source is not None and not sample_shapes(source):
            raise UserError(f"{key}: none of the sampled images is readable, such as {_first_fault(source)}.")
    listing = sources.listing
    if stored and listing and listing != stored and read_listing(stored).same_images(read_listing(listing)):
        sources = open_sources(config.data, stored, datasets)  # The run's own index may have more classes.
    index = sources.listing and index_name(sources.listing)
    if previous and before["index"] == index:
        splits = _as_before(sources, config.data, previous)
        if splits:
            return splits, before, True
    splits = held_out(sources, config.data)
    now: dict[str, Any] = {**fingerprint(splits.train), "index": index}
    if "digest" in now:
        now["classes"] = len(splits.train.classes)
    if len(splits.overlap.left_out):
        now["left_out"] = splits.overlap.record()
    return splits, now, False


def _as_before(sources: Splits, data: DataConfig, previous: Manifest) -> Splits | None:
    """Return the splits with the checkpoint's training images, or None if the sources do not hold those.

    The run leaves out the images that it began without, whatever the validation images are now.
    """
    left_out = recorded(previous["data"].get("left_out"))
    if max(len(left_out), left_out.max(initial=0)) >= len(sources.train):
        return None
    splits = held_out(sources, data, left_out)
    if not same_data(previous["data"], fingerprint(splits.train)):
        return None
    return splits


def with_settled_bands(config: Config, splits: Splits, previous: Manifest | None) -> Config:
    """Return the config with the keys that follow the images' bands. A continued run keeps those that it found."""
    stored = previous["config"]["data"] if previous else None
    data = config.data
    if stored and config.model.weights and PixelFormat.of(stored):
        data = _with_keys_of_the_weights(data, stored)
    # The model of a continued run has its own channels by now, and no longer tells those of its weights.
    has_rgb_weights = bool(config.model.weights) and (stored is not None or config.model.in_channels == RGB)
    data, warnings = settle_bands(data, splits.train, splits.val, has_rgb_weights, stored)
    splits.warnings += warnings
    keys: dict[str, Any] = {"model.in_channels": len(data.mean), "model.rgb_channels": None}
    pixel_format = PixelFormat.of(data)
    if pixel_format and pixel_format.rgb_channels:
        keys["model.rgb_channels"] = list(pixel_format.rgb_channels)
    return frozen_copy(config, data=data).with_keys(keys)


def _with_keys_of_the_weights(data: DataConfig, stored: dict[str, Any]) -> DataConfig:
    """Return `data` with the stored value of each open key that the run may have taken from its weights."""
    defaults = DataConfig()
    followed = ("channels", "rgb_bands", "scaling", "nodata", "window", "region", "mean", "std")
    keys = {key: stored[key] for key in followed if getattr(data, key) == getattr(defaults, key)}
    if "mean" in keys and data.band_count is None:  # It says that the values are in the order of the channels.
        keys["band_count"] = stored["band_count"]
    return frozen_copy(data, **keys)


def _require_the_dataset(config: Config, datasets: Datasets) -> None:
    if datasets.train is None and not config.run.accept_changes:
        raise UserError(
            f"The run in {config.run.dir!r} trains on a Python program's Dataset.\n"
            "Continue it with sslrun.train(..., dataset=...), or choose another run.dir."
        )


def _departures(data: DataConfig, stored: bytes) -> list[str]:
    """Return a warning if the source differs from the index that the run keeps to."""
    own = read_listing(stored)
    try:
        now = read_listing(current_listing(data))
    except UserError as error:
        return [f"{str(error).splitlines()[0]} The run keeps to its own {len(own.labels)} images."]
    if now.same_images(own):
        return []
    other = ""
    if len(now.labels) == len(own.labels):
        other = ", with other names or labels"
    return [
        f"data.path now holds {len(now.labels)} images{other}. The run keeps to its own {len(own.labels)}; "
        "run.accept_changes=true would use the data as it is now."
    ]


def _first_fault(source: Source) -> str:
    try:
        source.open(0)
    except UnreadableImage as error:
        return f"{source.name(0)!r}: {error}"
    return repr(source.name(0))


def load_small_data(config: Config, splits: Splits) -> None:
    """Decode a small data set into memory, and refuse it if too many of its images are unreadable."""
    data = config.data
    splits.cache(data, max(config.views.sizes(data.size)), comm.rank() == 0)
    for source in (splits.train, splits.val):
        if isinstance(source, CachedSource):
            error = too_many_unreadable(source, source.unreadable, data.max_bad_fraction)
            if error:
                raise error


def build_loaders(config: Config, splits: Splits, precision: Precision, cores: int) -> list[Loader]:
    """Return the loader for training, and the one for validation if there is any."""
    sources = [splits.train]
    if splits.val is not None and config.eval.every_steps != 0:
        sources.append(splits.val)
    return [build_loader(config, source, precision, cores) for source in sources]


def build_loader(config: Config, source: Source, precision: Precision, cores: int) -> Loader:
    workers = config.data.workers
    if workers is None:
        pixels = sum(side**2 for side in config.views.sizes(config.data.size))
        image_bytes = pixels * pixel_bytes(PixelFormat.of(config.data))
        batch_bytes = image_bytes * config.train.batch_size // comm.world_size()
        workers = default_workers(source, cores, precision.device, batch_bytes)
    return Loader(source, config.data, config.views, precision, workers)
