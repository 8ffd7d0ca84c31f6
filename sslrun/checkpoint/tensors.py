"""The safetensors part of a checkpoint. Ranks write the rows that they hold, and read those that they need."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from sslrun.checkpoint.manifest import Damaged, Manifest
from sslrun.errors import UserError
from sslrun.files import flush_to_disk
from sslrun.pieces import Piece


def snapshot(pieces: dict[str, Piece]) -> dict[str, Piece]:
    """Host copies of what this rank has to write, so that training can go on."""
    return {
        name: Piece(_copy_to_host(piece.tensor), piece.shape, piece.start, write=True)
        for name, piece in pieces.items()
        if piece.write
    }


def _copy_to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def write_file(path: Path, pieces: dict[str, Piece]) -> dict[str, Any]:
    """Returns the file's entry in the manifest."""
    save_file({name: piece.tensor for name, piece in pieces.items()}, path)
    # safetensors would leave it readable by its owner alone.
    with contextlib.suppress(OSError):  # Some network file systems have no modes.
        path.chmod(path.parent.stat().st_mode & 0o666)
    flush_to_disk(path)
    return {"sha256": _digest(path), "first_rows": {name: piece.start for name, piece in pieces.items()}}


def verify_file(path: Path, entry: dict[str, Any]) -> None:
    if not path.is_file():
        raise Damaged(f"its {path.name} is missing")
    if _digest(path) != entry["sha256"]:
        raise Damaged(f"its {path.name} does not match its checksum")


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


class TensorReader:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {name: tuple(s) for name, s in manifest["shapes"].items()}
        self._places: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        for file_name, entry in manifest["files"].items():
            file = safe_open(folder / file_name, "pt")
            for name, start in entry["first_rows"].items():
                self._places[name].append((file, start))

    def read(self, name: str) -> Tensor:
        """The whole tensor."""
        parts = [file.get_tensor(name) for file, _ in sorted(self._places[name], key=lambda place: place[1])]
        return torch.cat(parts) if len(parts) > 1 else parts[0].clone()

    def require_no_other(self, prefix: str, wanted: Container[str]) -> None:
        for name in self.shapes:
            if name.startswith(prefix) and name not in wanted:
                raise _misfit(f"it has no place for {name}")

    def fill(self, name: str, piece: Piece) -> None:
        """Copy the piece's rows into its tensor."""
        if self.shapes.get(name) != piece.shape:
            found = f"has shape {list(self.shapes[name])}" if name in self.shapes else "is missing"
            raise _misfit(f"{name} {found}, and {list(piece.shape)} is needed")
        target = piece.tensor.detach()
        if not piece.shape:
            target.copy_(self.read(name))
            return
        for file, start in self._places[name]:
            stored = file.get_slice(name)
            first = max(start, piece.start)
            end = min(start + stored.get_shape()[0], piece.start + len(target))
            if first < end:
                target[first - piece.start : end - piece.start] = stored[first - start : end - start]


def _misfit(reason: str) -> UserError:
    return UserError(
        f"The checkpoint does not fit this network: {reason}.\n"
        "Restore the model's and the method's settings, or choose another run.dir."
    )
