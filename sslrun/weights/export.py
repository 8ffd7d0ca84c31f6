"""Writes a network for other code. The files get their names only once the loading code gives equal features."""

import contextlib
import dataclasses
import importlib.util
import json
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from sslrun.checkpoint.manifest import is_checkpoint
from sslrun.errors import RunError, UserError, brief
from sslrun.models.config import RGB, TRAINING_ONLY_KEYS, ModelConfig
from sslrun.models.libraries import import_timm
from sslrun.runtime.atomic_files import flush_to_disk, nearest_existing
from sslrun.runtime.processes import stopping_at_once
from sslrun.runtime.scratch import remove_abandoned, scratch_folder
from sslrun.weights.band_code import verify_preprocess
from sslrun.weights.config import ExportConfig
from sslrun.weights.export_code import equivalent_in, formats_of, library_code, onnx_code, transformers_code
from sslrun.weights.from_run import is_run
from sslrun.weights.in_transformers.choose import in_transformers
from sslrun.weights.in_transformers.folder import CODE_FILE, MODEL_FILES, PROCESSOR_FILE, verify_processor, write_folder
from sslrun.weights.model_folder import WEIGHTS_FILES
from sslrun.weights.network import Network
from sslrun.weights.sidecar import FOLDER_SIDECAR, FORMAT, RGB_FORMAT, fixed_positions_warning, sidecar_path

_TOLERANCE = 1e-4
"""The export's features may differ by this share of the largest feature."""
_BATCH_SIZES = (1, 3)
"""The features are compared on batches of these sizes. ONNX is traced with another."""


class Exported(NamedTuple):
    format: str
    code: str
    code_path: Path
    difference: float
    warnings: list[str]


class _Written(NamedTuple):
    code_for: Callable[[Path], str]
    """It gives the code that loads the export from a path."""
    model: ModelConfig
    """These keys build a backbone that takes the written tensors back."""


def export(network: Network, config: ExportConfig) -> Exported:
    out = Path(config.out)
    network.preprocessing.require_known_scaling()
    kind = _format(network, config)
    if config.is_folder:
        _require_free_folder(out, network)
        code_path = out / CODE_FILE
    else:
        _require_free(out, network)
        code_path = out.with_name(f"{out.name}.py")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # Without a name of their own, drafts could be taken for abandoned by a node that cannot see their lock.
        prefix = f".export-{out.name[:50]}-"
        remove_abandoned(out.parent, prefix)
        # Renaming needs one file system, and an existing folder may be a mount of another.
        with stopping_at_once(), scratch_folder(nearest_existing(code_path.parent), prefix) as drafts:
            draft = drafts if config.is_folder else drafts / out.name
            written = _write(network, kind, draft)
            difference = _verify(network, written.code_for(draft))
            exported = Exported(kind, written.code_for(out), code_path, difference, _warnings(network, written))
            (drafts / code_path.name).write_text(exported.code, encoding="utf-8")
            sidecar = sidecar_path(draft)
            sidecar.write_text(json.dumps(_description(network, written.model, exported), indent=1) + "\n")
            if config.is_folder and network.preprocessing.pixel_format:
                (out / PROCESSOR_FILE).unlink(missing_ok=True)  # An earlier export's would prepare RGB images.
            _publish(drafts, sidecar, code_path.parent)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write out={str(out)!r}: {getattr(error, 'strerror', None) or error}.") from None
    return exported


def _warnings(network: Network, written: _Written) -> list[str]:
    """Return what whoever uses the export should know."""
    if not _has_fixed_positions(network, written.model):
        return network.warnings
    warning = fixed_positions_warning(network.preprocessing.size)
    return [*network.warnings, warning]


def _has_fixed_positions(network: Network, written: ModelConfig) -> bool:
    """Return whether the export has lost the published grid, from which the network resizes its positions."""
    return bool(getattr(network.model, "position_grid", None)) and not getattr(written, "position_grid", None)


def _publish(drafts: Path, sidecar: Path, folder: Path) -> None:
    """Move all drafts into the folder, whatever their names: ONNX keeps weights above 2 GB in a further file."""
    mode = sidecar.stat().st_mode
    # The sidecar goes first, so that a folder which an interruption leaves is known as ours, and may be replaced.
    paths = sorted(drafts.iterdir(), key=lambda path: path != sidecar)
    for path in paths:
        with contextlib.suppress(OSError):  # safetensors would leave a file readable by its owner alone.
            path.chmod(mode)
        flush_to_disk(path)
    folder.mkdir(exist_ok=True)
    for path in paths:
        path.replace(folder / path.name)


def _format(network: Network, config: ExportConfig) -> str:
    possible = formats_of(network)
    kind = config.format or ("onnx" if config.is_onnx else possible[0])
    if kind in possible and (kind == "onnx") == config.is_onnx and (kind == "transformers") == config.is_folder:
        return kind
    outs = {"onnx": " out=FILE.onnx", "transformers": " out=DIR"}
    file = " out=FILE.safetensors" if config.is_folder else ""
    cures = [f"format={other}{outs.get(other, file)}" for other in possible]
    what = f"model={network.model.name}"
    if getattr(network.backbone, "small_stem", False) and config.is_folder:
        what += " with the stem for small images"
    raise UserError(f"{what} does not exist in {config.format or 'torchvision or timm'}.\nUse {' or '.join(cures)}.")


def _require_free(out: Path, network: Network) -> None:
    if out.is_dir():
        raise UserError(f"out={str(out)!r} is a folder.\nName a file.")
    if is_checkpoint(out.parent):
        raise UserError(f"out={str(out)!r} lies inside a checkpoint.\nChoose another folder.")
    if _is_source(out, network):
        raise UserError(f"out={str(out)!r} would replace model.weights.\nChoose another name.")
    if sidecar_path(out).name == FOLDER_SIDECAR:
        raise UserError(f"out={str(out)!r} belongs to an export for transformers.\nChoose another folder.")


def _require_free_folder(out: Path, network: Network) -> None:
    """Refuse a folder in which anything but an earlier export would be replaced."""
    if os.path.lexists(out) and not out.is_dir():
        raise UserError(f"out={str(out)!r} is a file, and format=transformers writes a folder.\nChoose another name.")
    if is_checkpoint(out.parent) or (out.is_dir() and is_run(out)):
        raise UserError(f"out={str(out)!r} would alter a run or its checkpoint.\nChoose another folder.")
    if _is_source(out / "model.safetensors", network):
        raise UserError(f"out={str(out)!r} would replace model.weights.\nChoose another name.")
    taken = [name for name in (*MODEL_FILES, CODE_FILE) if (out / name).exists()]
    if taken and not (out / FOLDER_SIDECAR).exists():
        raise UserError(f"out={str(out)!r} has a {taken[0]} that is no export of sslrun.\nChoose another folder.")


def _is_source(path: Path, network: Network) -> bool:
    given = network.model.weights
    if not (given and path.exists()):
        return False
    sources = [Path(given, name) for name in ("", *WEIGHTS_FILES)]
    return any(source.is_file() and path.samefile(source) for source in sources)


def _write(network: Network, kind: str, path: Path) -> _Written:
    if kind == "onnx":
        return _Written(_write_onnx(network, path), network.model)
    if kind == "transformers":
        return _write_for_transformers(network, path)
    return _write_tensors(network, kind, path)


def _write_for_transformers(network: Network, folder: Path) -> _Written:
    model = in_transformers(network)
    assert model is not None
    write_folder(model, network.preprocessing, folder)
    return _Written(lambda path: transformers_code(model, path, network.preprocessing), model.model)


def _write_tensors(network: Network, library: str, path: Path) -> _Written:
    if library == "timm":
        import_timm("Verifying format=timm")
    equivalent = equivalent_in(library, network)
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in equivalent.tensors.items()}
    if path.suffix.lower() == ".safetensors":
        save_file(tensors, path)
    else:
        with open(path, "wb") as file:
            torch.save(tensors, file)
    return _Written(lambda path: library_code(equivalent, path, network.preprocessing), equivalent.model)


def _write_onnx(network: Network, path: Path) -> Callable[[Path], str]:
    missing = [name for name in ("onnx", "onnxscript", "onnxruntime") if importlib.util.find_spec(name) is None]
    if missing:
        raise UserError(f"format=onnx needs more packages.\nInstall them: pip install {' '.join(missing)}")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program: Any = torch.onnx.export(
                network.backbone,
                (_images(network, 2),),
                input_names=["images"],
                output_names=["features"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RunError(f"torch cannot turn this backbone into ONNX: {brief(error.__cause__ or error)}") from None
    program.save(path)
    return lambda path: onnx_code(path, network.preprocessing)


def _images(network: Network, count: int) -> Tensor:
    size = network.preprocessing.size
    return torch.randn(count, network.backbone.in_channels, size, size, generator=torch.Generator().manual_seed(count))


@torch.no_grad()
def _verify(network: Network, code: str) -> float:
    """Run the loading code, and return the largest difference in features as a share of the largest feature."""
    differences = []
    names: dict[str, Any] = {}
    for images in (_images(network, count) for count in _BATCH_SIZES):
        ours = network.backbone(images)
        try:
            if not names:
                exec(code, names)
            if "session" in names:
                theirs = torch.from_numpy(names["session"].run(["features"], {"images": images.numpy()})[0])
            else:
                theirs = names.get("encode", names["model"])(images)
        except Exception as error:  # onnxruntime's types extend nothing else.
            raise RunError(f"The export does not load and run, so it was not written: {brief(error)}") from None
        differences.append((theirs - ours).abs().max() / ours.abs().max().clamp(min=1e-30))
    difference = torch.stack(differences).max().item()
    if not difference <= _TOLERANCE:
        raise RunError(f"The export's features differ by {difference:.2g} of the largest, so it was not written.")
    if "processor" in names:
        verify_processor(names["processor"], network.preprocessing)
    if network.preprocessing.pixel_format:
        verify_preprocess(names["preprocess"], network.preprocessing)
    return difference


def _model_keys(model: ModelConfig) -> dict[str, Any]:
    """Return the keys of the model. Those of a network for RGB are the ones that every release of sslrun knows."""
    keys = {key: value for key, value in dataclasses.asdict(model).items() if key not in TRAINING_ONLY_KEYS}
    del keys["rgb_channels"]  # The tensors already have the filters in their places.
    if model.in_channels == RGB:
        del keys["in_channels"]
    return keys


def _description(network: Network, model: ModelConfig, exported: Exported) -> dict[str, Any]:
    preprocessing = network.preprocessing
    description = {
        "sslrun_export": RGB_FORMAT,
        "format": exported.format,
        "size": preprocessing.size,
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "crop_fraction": preprocessing.crop_fraction,
        "interpolation": "bilinear",
        "feature_dim": network.backbone.feature_dim,
        "model": _model_keys(model),
        "step": network.step,
        "warnings": network.warnings,
        "only_at_size": _has_fixed_positions(network, model),
        "code": exported.code,
    }
    if preprocessing.pixel_format is None:
        return description
    return description | {"sslrun_export": FORMAT, "pixel_format": preprocessing.pixel_format.keys()}
