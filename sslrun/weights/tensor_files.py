"""Reads the tensors of a weights file, without running anything in it."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from sslrun.errors import UserError
from sslrun.models.config import HUB_PREFIX, PRETRAINED


class _Skipped:
    """Stands in for a value that training scripts save beside the weights, and that we have no use for."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_SKIPPED_NAMES = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
    "argparse.Namespace",
    "types.SimpleNamespace",
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
)

_NOT_WEIGHTS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the weights.\nRun `git lfs pull`.",
    b"<": "is a web page, not the weights.\nDownload them again, from the file's own address.",
}


def read_tensors(path: Path, shapes_only: bool = False) -> dict[str, Tensor]:
    """Return the file's tensors by name, with dots between the keys of nested dictionaries.

    The content decides the format, not the suffix. With `shapes_only`, the tensors are on the meta device.
    """
    where = f"model.weights={str(path)!r}"
    try:
        with open(path, "rb") as file:
            start = file.read(32)
    except OSError as error:
        if path.name.lower() == PRETRAINED:
            raise UserError(
                f"model.weights={path.name} is no file.\nFor a download, write model.weights={PRETRAINED}."
            ) from None
        raise UserError(
            f"{where}: {error.strerror}.\nCheck the path. A model on the hub is {HUB_PREFIX}OWNER/NAME."
        ) from None
    if start[8:9] == b"{":
        try:
            return _shapes_in_safetensors(path) if shapes_only else load_file(path)
        except SafetensorError as error:
            raise UserError(f"{where} is cut short or damaged ({error}).\nCopy it again.") from None
    for mark, problem in _NOT_WEIGHTS.items():
        if start.lstrip().startswith(mark):
            raise UserError(f"{where} {problem}")
    if not start.startswith((b"PK", b"\x80")):
        raise UserError(f"{where} is neither a safetensors file nor one of torch.save.")
    content = _load_torch(path, where, "meta" if shapes_only else "cpu")
    if isinstance(content, dict) and str(content.get("type")) in ("shard", "shard_list", "slice", "slice_list"):
        raise UserError(
            f"{where} is one of VISSL's FSDP pieces (type {content['type']}).\n"
            "Have VISSL's extra_scripts/convert_sharded_checkpoint.py make a consolidated checkpoint of it."
        )
    tensors = dict(_flattened(content, "", set()))
    if not tensors:
        raise UserError(f"{where} holds no tensors by name.\nSave the model's state_dict().")
    return tensors


def _shapes_in_safetensors(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: torch.empty(file.get_slice(name).get_shape(), device="meta") for name in names}


def _load_torch(path: Path, where: str, device: str) -> Any:
    try:
        stand_ins: list[Any] = [(type("Skipped", (_Skipped,), {}), name) for name in _SKIPPED_NAMES]
        # An open file, because torch would go by the suffix.
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(), open(path, "rb") as file:
            warnings.simplefilter("ignore")
            return torch.load(file, map_location=device, weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # A damaged file raises many types.
        named = re.search(r"GLOBAL ([\w.]+)|Can only .* but got <class '([\w.]+)'>", str(error))
        if named:
            raise UserError(
                f"{where} holds an object of {named[1] or named[2]}, and loading that could run code.\n"
                "Where you trust the file, load it yourself and save only the state_dict()."
            ) from None
        if "TorchScript" in str(error):
            raise UserError(f"{where} is a TorchScript program.\nSave its state_dict() instead.") from None
        raise UserError(
            f"{where} is cut short, damaged, or not written by torch.save with its default protocol.\n"
            "Copy or save it again."
        ) from None


def _flattened(content: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its dotted name. `seen` guards against a dictionary that contains itself."""
    if isinstance(content, dict) and id(content) not in seen:
        seen.add(id(content))
        for key, value in content.items():
            if isinstance(value, Tensor):
                yield f"{prefix}{key}", value.detach()
            else:
                yield from _flattened(value, f"{prefix}{key}.", seen)
