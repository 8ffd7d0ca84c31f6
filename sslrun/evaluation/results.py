"""Writes the file that `evaluate` or `embed` leaves."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sslrun.checkpoint.manifest import is_checkpoint
from sslrun.errors import UserError
from sslrun.runtime.atomic_files import nearest_existing, open_atomically, require_writable_folder, write_atomically

FORMAT = 1


def require_writable(key: str, path: Path, is_folder: bool = False) -> None:
    """Raise a UserError if the path cannot be written, before any work is done. It creates nothing."""
    if os.path.isdir(path) and not is_folder:
        raise UserError(f"{key}={str(path)!r} is a folder.\nName a file.")
    folder = path if is_folder else path.parent
    require_writable_folder(key, folder)
    is_status = path.name == "status.json" and os.path.exists(path.with_name("config.yaml"))
    if is_status or is_checkpoint(nearest_existing(folder)):
        raise UserError(f"{key}={str(path)!r} would alter a run or its checkpoint.\nChoose another {key}.")


def write_scores(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps({"format": FORMAT, **content}, indent=1, allow_nan=False) + "\n")


def write_picture(path: Path, picture: Image.Image) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as file:
        picture.save(file, "PNG")


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write an .npz file as a stream, because the features may fill most of the memory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as file:
        np.savez(file, format=FORMAT, **arrays)
