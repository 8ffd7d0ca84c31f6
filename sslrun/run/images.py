"""The images of a run: opened, compared with its checkpoint's, and held in memory if they are few."""

import sys
from typing import Any

from sslrun import comm
from sslrun.checkpoint.manifest import Manifest
from sslrun.config.schema import Config
from sslrun.data.cache import CachedSource, sample_shapes
from sslrun.data.fingerprint import fingerprint, same_data
from sslrun.data.splits import Splits, open_splits
from sslrun.errors import UserError
from sslrun.monitor.skipped import too_many_unreadable
from sslrun.run_folder import RunFolder, index_name


def open_data(config: Config, folder: RunFolder, previous: Manifest | None) -> tuple[Splits, dict[str, Any], bool]:
    """The images, their description for the manifest, and whether they are the previous checkpoint's."""
    before = previous["data"] if previous else {}
    stored = folder.stored_index(before["index"]) if before.get("index") and not config.run.accept_changes else None
    splits = open_splits(config.data, stored)
    index = splits.listing and index_name(splits.listing)
    if previous and before["index"] == index and same_data(previous["data"], fingerprint(splits.train)):
        if stored and config.data.path != previous["config"]["data"]["path"]:
            count = len(open_splits(config.data).train)
            if count != len(splits.train):
                splits.warnings.append(
                    f"The new data.path holds {count} images. The run keeps to its own {len(splits.train)}; "
                    "run.accept_changes=true would use the folder as it is now."
                )
        return splits, before, True
    if stored:
        splits = open_splits(config.data)
    for key, source in (("data.path", splits.train), ("data.val_path", splits.val)):
        if source is not None and not sample_shapes(source):
            raise UserError(f"{key}: none of the sampled images is readable, such as {source.name(0)!r}.")
    return splits, {**fingerprint(splits.train), "index": splits.listing and index_name(splits.listing)}, False


def load_small_data(config: Config, splits: Splits) -> None:
    data = config.data
    splits.cache(data, max(config.views.sizes(data.size)), comm.rank() == 0 and sys.stderr.isatty())
    for source in (splits.train, splits.val):
        unreadable = source.unreadable if isinstance(source, CachedSource) else {}
        if source is not None and (error := too_many_unreadable(source, unreadable, data.max_bad_fraction)):
            raise error
