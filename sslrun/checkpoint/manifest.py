"""The JSON part of a checkpoint, and the folders that hold checkpoints. docs/checkpoints.md has the format."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sslrun._version import __version__
from sslrun.errors import UserError
from sslrun.runtime.atomic_files import write_atomically

FORMAT = 1
FILE_NAME = "manifest.json"
BEST = "best"
"""The folder, among the checkpoints, that holds the best one."""

Manifest = dict[str, Any]
Content = TypeVar("Content")


class Checkpoint(NamedTuple):
    folder: Path
    manifest: Manifest


class Damaged(Exception):
    """The checkpoint is not as it was written. The message says how."""


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(folder: Path) -> int:
    """Return the step in the name of a checkpoint's folder."""
    return int(folder.name.removeprefix("step-"))


def checkpoint_folders(parent: Path) -> list[Path]:
    """Return the folders in `parent` that are named like checkpoints, the newest first."""
    folders = [path for path in parent.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=step_of, reverse=True)


def is_checkpoint(folder: Path) -> bool:
    """Return whether the folder holds a checkpoint.

    Its content decides: users copy checkpoints under other names, and other programs write manifests too.
    """
    return os.path.exists(folder / FILE_NAME) and any(folder.glob("rank-*.safetensors"))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    manifest = json.loads(json.dumps({"format": FORMAT, **manifest}))  # The checksum is of what a reader gets.
    write_atomically(folder / FILE_NAME, json.dumps({**manifest, "sha256": _digest(manifest)}, indent=1))


def read_manifest(folder: Path) -> Manifest:
    """Return the checkpoint's manifest, or raise `Damaged`."""
    try:
        manifest = json.loads((folder / FILE_NAME).read_bytes())
        version = int(manifest["format"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"its {FILE_NAME} is missing or unreadable") from None
    if version > FORMAT:
        raise UserError(
            f"The checkpoint {str(folder)!r} has format {version}, and sslrun {__version__} reads up to "
            f"format {FORMAT}.\nUpgrade sslrun to continue this run."
        )
    if manifest.pop("sha256", None) != _digest(manifest):
        raise Damaged(f"its {FILE_NAME} does not match its checksum")
    return manifest


def read_newest(folders: Iterable[Path], read: Callable[[Path], Content]) -> tuple[Content | None, dict[Path, str]]:
    """Read the newest checkpoint that is not damaged, from `folders` in the order of `checkpoint_folders`.

    `read` decides how much is verified, and raises `Damaged`. Return what it gave, or None if no checkpoint is whole,
    and what is wrong with each checkpoint that was passed over.
    """
    damaged: dict[Path, str] = {}
    for folder in folders:
        try:
            return read(folder), damaged
        except Damaged as error:
            damaged[folder] = str(error)
    return None, damaged


def newest_manifest(parent: Path) -> Manifest | None:
    """Return the newest manifest that is whole, without looking at the tensors."""
    manifest, _ = read_newest(checkpoint_folders(parent), read_manifest)
    return manifest


def final_checkpoint(parent: Path) -> Checkpoint:
    """Return the checkpoint with which a run has just finished. No older one may stand in for it."""
    folder = checkpoint_folders(parent)[0]
    return Checkpoint(folder, read_manifest(folder))


def _digest(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
