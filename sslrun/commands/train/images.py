"""The images of a run: opened, compared with its checkpoint's, held in memory if they are few, and given loaders."""

from typing import Any

from sslrun.checkpoint.manifest import Manifest
from sslrun.config.schema import Config
from sslrun.data.bands.settle import settle_bands
from sslrun.data.config import DataConfig
from sslrun.data.datasets import NO_DATASETS, Datasets
from sslrun.data.fingerprint import fingerprint, same_data
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.in_memory import CachedSource, sample_shapes
from sslrun.data.loading.loader import Loader, default_workers
from sslrun.data.loading.unreadable import too_many_unreadable
from sslrun.data.source import Source, UnreadableImage
from sslrun.data.splits import Splits, current_listing, open_splits, read_listing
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
    before = previous["data"] if previous else {}
    stored = None
    if before.get("index"):
        stored = folder.stored_index(before["index"])
    if previous and stored and not config.run.accept_changes:
        splits = open_splits(config.data, stored, datasets=datasets)
        if splits.listing == stored and same_data(previous["data"], fingerprint(splits.train)):
            # Listing a large folder again would delay every restart.
            if config.data.name != "folder" or config.data.path != previous["config"]["data"]["path"]:
                splits.warnings += _departures(config.data, stored)
            return splits, before, True
    splits = open_splits(config.data, datasets=datasets)
    for key, source in (("data.path", splits.train), ("data.val_path", splits.val)):
        if source is not None and not sample_shapes(source):
            raise UserError(f"{key}: none of the sampled images is readable, such as {_first_fault(source)}.")
    if stored and splits.listing and read_listing(stored).same_images(read_listing(splits.listing)):
        splits.listing = stored
    index = splits.listing and index_name(splits.listing)
    now = fingerprint(splits.train)
    if previous and before["index"] == index and same_data(previous["data"], now):
        return splits, before, True
    return splits, {**now, "index": index}, False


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
