"""The evaluated network in a run's checkpoint: from any engine, on a CPU and without a process group."""

import dataclasses
from pathlib import Path

from sslrun.checkpoint.manifest import BEST, FILE_NAME, checkpoint_folders, folder_name, read_manifest, read_newest
from sslrun.checkpoint.quality import quality_warnings
from sslrun.checkpoint.tensors import TensorReader, verify_file
from sslrun.errors import UserError
from sslrun.methods.registry import method_class
from sslrun.models.config import ModelConfig
from sslrun.models.lora import merged_tensors
from sslrun.models.registry import model_schema
from sslrun.run_folder import RunFolder
from sslrun.weights.preprocessing import Preprocessing
from sslrun.weights.weights import Weights


def is_run(path: Path) -> bool:
    """Return whether the path is a run, a checkpoint, or the folder of a run's checkpoints."""
    queued = any(path.glob("submitted/job-*.sbatch"))
    return queued or (path / FILE_NAME).exists() or bool(RunFolder(path).status() or _checkpoints(path, "newest"))


def read_run(path: Path, which: str = "newest", key: str = "run.dir") -> Weights:
    """Return the evaluated network of the run's newest or best checkpoint. `key` names the setting in errors.

    A damaged checkpoint gives way to an older one, as in training.
    """
    if not path.exists():
        raise UserError(f"{key}={str(path)!r} does not exist.\nCheck the path.")
    if not is_run(path):
        cure = "For a weights file, use model=NAME model.weights=FILE." if path.is_file() else "Check the path."
        raise UserError(f"{key}={str(path)!r} is not a run or a checkpoint of sslrun.\n{cure}")
    weights, problems = read_newest(_checkpoints(path, which), _read_checkpoint)
    damaged = [f"{folder.name} is damaged: {problem}." for folder, problem in problems.items()]
    if weights is not None:
        weights.warnings += damaged
        return weights
    if damaged:
        raise UserError("\n  ".join([f"No checkpoint in {str(path)!r} is whole:", *damaged]))
    if which == "best":
        raise UserError(
            f"The run in {str(path)!r} has no best checkpoint, which validation chooses.\nUse run.checkpoint=newest."
        )
    # The best checkpoint of step 0 holds only the weights that the run was given.
    if any(folder.name != folder_name(0) for folder in _checkpoints(path, "best")):
        raise UserError(f"The run in {str(path)!r} has only a best checkpoint.\nUse run.checkpoint=best.")
    raise UserError(f"The run in {str(path)!r} has no checkpoint yet.\nWait for its first, or train it.")


def stored_config(path: Path) -> dict | None:
    """Return the config in the newest whole manifest of a run or a checkpoint, without reading any tensor."""
    manifest, _ = read_newest(_checkpoints(path, "newest"), read_manifest)
    if manifest is None:
        return None
    return manifest["config"]


def newest_checkpoint(path: Path) -> Path | None:
    """Return the checkpoint that a run's path stands for at this moment, without reading any tensor."""
    folder, _ = read_newest(_checkpoints(path, "newest"), _with_whole_manifest)
    return folder


def _with_whole_manifest(folder: Path) -> Path:
    read_manifest(folder)
    return folder


def _checkpoints(path: Path, which: str) -> list[Path]:
    if (path / FILE_NAME).exists():
        return [path]
    if which == "best":
        return checkpoint_folders(RunFolder(path).checkpoints / BEST)
    return checkpoint_folders(RunFolder(path).checkpoints) or checkpoint_folders(path)


def _read_checkpoint(folder: Path) -> Weights:
    manifest = read_manifest(folder)
    config = manifest["config"]
    evaluated = method_class(config["loss"]["name"]).evaluated
    model = stored_model(config["model"], folder)
    prefix = f"model/{evaluated}."
    files = {
        name: entry
        for name, entry in manifest["files"].items()
        if any(tensor.startswith(prefix) for tensor in entry["first_rows"])
    }
    for name, entry in files.items():
        verify_file(folder / name, entry)
    reader = TensorReader(folder, manifest | {"files": files})
    tensors = {name.removeprefix(prefix): reader.read(name) for name in reader.shapes if name.startswith(prefix)}
    adapt = config.get("adapt", {})
    if adapt.get("name") == "lora":
        tensors = merged_tensors(tensors, adapt["alpha"] / adapt["rank"])
    return Weights(
        tensors,
        path=str(folder),
        kind=f"{config['loss']['name']}'s {evaluated.replace('.', ' ')} at step {manifest['step']}",
        model=model,
        preprocessing=Preprocessing.of(config["data"]),
        step=manifest["step"],
        warnings=quality_warnings(folder, manifest),
    )


def stored_model(values: dict, place: Path) -> ModelConfig:
    schema = model_schema(values["name"])
    unknown = sorted(values.keys() - {field.name for field in dataclasses.fields(schema)})
    if unknown:
        raise UserError(
            f"{str(place)!r} has model.{unknown[0]}, which model={values['name']} does not know.\n"
            "Use the version of sslrun, or of the backbone's package, that wrote it."
        )
    return schema(**values)
