"""The files of a model as transformers and timm save it, in a folder or on the hub. None of its code is ever run."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from sslrun.errors import UserError, brief
from sslrun.weights.hub import Repository
from sslrun.weights.tensor_files import read_tensors

WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""The first of these that exists is read. An index lists the files of a sharded model."""

ModelFolder = Path | Repository


def find_file(folder: ModelFolder, name: str) -> Path | None:
    if isinstance(folder, Path):
        return folder / name if (folder / name).is_file() else None
    if folder.is_known_to_lack(name):
        return None
    return folder.fetch(name)


def weights_file(folder: ModelFolder) -> Path | None:
    """Return the file with the tensors, or their index."""
    if isinstance(folder, Repository):
        # Offline, nobody can say that the files earlier in the list do not exist.
        for name in WEIGHTS_FILES:
            if folder.cached(name):
                return folder.cached(name)
    return next(filter(None, (find_file(folder, name) for name in WEIGHTS_FILES)), None)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {str(path)!r}: {error.strerror}.\nCheck that file.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{str(path)!r} is damaged: {brief(error)}.\nCopy it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{str(path)!r} is damaged: it holds no keys.\nCopy it again.")
    return content


def read_file_or_shards(path: Path, folder: ModelFolder, shapes_only: bool = False) -> dict[str, Tensor]:
    """Return the tensors of a weights file, or of all the files in `folder` that an index lists."""
    if not path.name.endswith(".index.json"):
        return read_tensors(path, shapes_only)
    places = read_json(path).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise UserError(f"{str(path)!r} is damaged: its weight_map must name files beside it.\nCopy it again.")
    tensors: dict[str, Tensor] = {}
    for name in sorted(set(names)):
        shard = find_file(folder, name)
        if shard is None:
            raise UserError(f"{folder} lacks {name}, which {path.name} lists.\nCopy all of the model's files.")
        tensors |= read_tensors(shard, shapes_only)
    return tensors
