"""Recognises what sslrun itself has written into a folder of images."""

import os
import re
from collections.abc import Collection

from sslrun.data.index import paths
from sslrun.run_folder import RunFolder

PACK_INDEX = "index.npz"
_ALWAYS = ("sslrun-views.png", "mlruns", "mlartifacts")
"""These are the picture of `sslrun check`, and the folders in which MLflow keeps a run's pictures."""
_RESULT = re.compile(rb'\{\n "format": \d+,\n "protocol"')
_DEFAULT_RESULT_NAME = re.compile(r".*-[0-9a-f]{8}\.(png|npz)")
_MOST_RESULTS = 100
"""More JSON files than this in one folder are the images' annotations, and are not looked into."""


def own_entries(folder: str, names: Collection[str]) -> set[str]:
    """Return those of a folder's entries that sslrun wrote, and that might pass for images or hold some."""
    own = set(_ALWAYS)
    if "config.yaml" in names:
        run = RunFolder(folder)
        if run.was_locked() or "step" in run.status():
            own |= {entry.name for entry in (run.tensorboard, run.trackers, run.checkpoints, run.start)}
    if os.path.basename(folder) == "evaluations":
        own.update(filter(_DEFAULT_RESULT_NAME.fullmatch, names))
    results = [name for name in names if name.endswith(".json")]
    if len(results) <= _MOST_RESULTS:
        for name in results:
            picture = name.removesuffix(".json") + ".png"
            if picture in names and _RESULT.match(paths.start_of(os.path.join(folder, name))):
                own.add(picture)
    return own


def is_part_of_a_pack(names: Collection[str]) -> bool:
    """Return whether a folder with these entries is the `train` or `val` of a pack."""
    return PACK_INDEX in names and "000000.tar" in names
