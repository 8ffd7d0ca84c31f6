"""Reads and tries the teacher before any rank starts, and compares it with the one that the run began with."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sslrun.checkpoint.manifest import BEST, Manifest
from sslrun.config.network import take_network
from sslrun.config.schema import Config
from sslrun.config.weights_sources import describe_source
from sslrun.errors import UserError
from sslrun.evaluation.patches.sizing import map_shape
from sslrun.methods.registry import method_class
from sslrun.models.backbone import Backbone, NoFeatureMaps
from sslrun.models.build import build_backbone
from sslrun.models.config import HUB_PREFIX, PRETRAINED, ViTConfig
from sslrun.models.placeholders import placeholder_weights
from sslrun.models.registry import model_schema
from sslrun.run_folder import RunFolder
from sslrun.runtime import comm
from sslrun.runtime.atomic_files import require_writable_folder
from sslrun.settings import editable_copy, frozen_copy
from sslrun.teacher.cache import cache_root
from sslrun.teacher.channels import teacher_input
from sslrun.teacher.spec import TeacherInput, TeacherSpec
from sslrun.weights.network import Network, load_network

_KEY_OF_MODEL = re.compile(r"(?<![\w/.'-])(?:model\.(?!safetensors|onnx|pth?\b|bin\b)|data\.(?=size|mean|std))")


@dataclass(frozen=True)
class TeacherPlan:
    spec: TeacherSpec
    report: str
    warnings: list[str]

    @property
    def identity(self) -> dict[str, Any]:
        """Return what a checkpoint says of the teacher, in place of its tensors."""
        spec = self.spec
        return {
            "weights": spec.model.weights,
            "checksum": spec.checksum,
            "model": spec.architecture,
            "input": dataclasses.asdict(spec.input),
        }


def plan_teacher(config: Config, previous: Manifest | None = None) -> TeacherPlan | None:
    """Return the teacher, if the method has one. All ranks that exist call this together, and rank 0 reads it."""
    if not config.teacher.weights:
        return None
    found = comm.json_from_first_rank(lambda: dataclasses.asdict(_examine(config, previous)))
    spec = found["spec"]
    spec |= {"model": model_schema(spec["model"]["name"])(**spec["model"]), "input": TeacherInput(**spec["input"])}
    return TeacherPlan(TeacherSpec(**spec), found["report"], found["warnings"])


def teacher_changes(previous: Manifest, now: dict[str, Any] | None) -> list[str]:
    """Return a line for each difference between the checkpoint's teacher and this `identity`."""
    before = previous.get("teacher")
    if before is None or now is None:
        return []  # The method has changed, or has no teacher.
    if before["checksum"] != now["checksum"]:
        return [
            f"teacher.weights holds another teacher: {before['weights']} with checksum {before['checksum'][:12]} "
            f"before, {now['weights']} with checksum {now['checksum'][:12]} now"
        ]
    return [
        f"the teacher's {key}: {before[part][key]} before, {value} now"
        for part in ("model", "input")
        for key, value in now[part].items()
        if before[part].get(key, value) != value
    ]


def _examine(config: Config, previous: Manifest | None) -> TeacherPlan:
    if config.teacher.cache_views and config.data.region:
        raise UserError(
            "teacher.cache_views keeps views of whole images, and data.region trains on ever other parts of them.\n"
            "Set teacher.cache_views=0, or cut the scenes into tiles."
        )
    network = _load(config, previous)
    size = network.preprocessing.size
    shape = None
    student_patch_dim = 0
    if method_class(config.loss.name).uses_teacher_patches(editable_copy(config.loss)):
        shape = _map_shape(network.backbone, size, "teacher")
        with torch.random.fork_rng(devices=[]), placeholder_weights():
            student = build_backbone(config.model, config.data.size).eval()
        student_patch_dim, _, _ = _map_shape(student, config.data.size, "student")
    if config.teacher.cache_views and not cache_root(config.teacher).is_dir():
        # A complete cache may be one that the user can only read.
        require_writable_folder("teacher.cache_dir", cache_root(config.teacher))
    spec = TeacherSpec(
        model=network.model,
        input=teacher_input(network, config.teacher, config.data),
        checksum=network.checksum,
        parameters=sum(weight.numel() for weight in network.backbone.parameters()),
        feature_dim=network.backbone.feature_dim,
        map_shape=shape,
        student_patch_dim=student_patch_dim,
    )
    return TeacherPlan(spec, _in_the_teachers_keys(network.report), _doubts(network, config))


def _load(config: Config, previous: Manifest | None) -> Network:
    """Load the teacher. A run keeps to the very checkpoint or commit that it began with, while its key is the same."""
    weights = str(config.teacher.weights)
    if previous is None or "teacher" not in previous:
        return _load_from(weights, config)
    began_with = previous["teacher"]
    if weights != previous["config"]["teacher"]["weights"]:
        return _load_from(weights, config)
    pinned = began_with["weights"]
    if pinned == PRETRAINED or pinned.startswith(HUB_PREFIX) or os.path.exists(pinned):
        return _load_from(pinned, config)
    if config.run.accept_changes and os.path.exists(weights):
        return _load_from(weights, config)
    raise UserError(
        f"The run in {config.run.dir!r} needs its teacher, {pinned} with checksum {began_with['checksum'][:12]}, "
        "which is missing. Checkpoints do not hold it.\n"
        "Put it back, or give its new place as teacher.weights. With run.accept_changes=true, that may be another."
    )


def _doubts(network: Network, config: Config) -> list[str]:
    """Return the warnings about the teacher's weights."""
    warnings = [_in_the_teachers_keys(warning) for warning in network.warnings]
    run = RunFolder(str(config.teacher.weights))
    if run.status().get("state", "finished") != "finished":
        warnings.append(
            f"Its run has not finished, and will delete {network.model.weights} if it goes on. This run could then "
            "not be continued. To be safe, export the teacher, and give that file as teacher.weights."
        )
    best = f"teacher.weights={run.checkpoints / BEST}"
    return [f"The teacher: {warning.replace('run.checkpoint=best', best)}" for warning in warnings]


def _load_from(weights: str, config: Config) -> Network:
    teacher = config.teacher
    model = teacher.model or {}
    values = {
        "model": {"name": None, **model, "weights": weights},
        "data": {"size": teacher.size, "mean": teacher.mean, "std": teacher.std},
    }
    with _naming_the_teachers_keys():
        network = load_network(take_network(values, [f"model.{key}" for key in model]))
        if "position_antialias" in model or not _aliases_its_positions(network):
            return network
    report = f"{network.report} Below its own size, it gets teacher.position_antialias=true."
    return dataclasses.replace(network, model=frozen_copy(network.model, position_antialias=True), report=report)


def _aliases_its_positions(network: Network) -> bool:
    """Return whether a ViT runs below its own size, and would pick its positions there without averaging them.

    That is how transformers runs DINOv2, and at 84 pixels it costs the teacher ten points of kNN.
    """
    if not isinstance(network.model, ViTConfig) or network.model.position_antialias:
        return False
    own = describe_source(str(network.model.weights), needs_model=False).preprocessing
    return own is not None and network.preprocessing.size < own.size


def _map_shape(backbone: Backbone, size: int, role: str) -> list[int]:
    try:
        return list(map_shape(backbone, size, size))
    except NoFeatureMaps as error:
        raise UserError(
            f"The patch term needs the {role}'s patch features. {str(error).splitlines()[0]}\n"
            f"Add loss.patch_weight=0, or choose another {role}."
        ) from None


@contextlib.contextmanager
def _naming_the_teachers_keys() -> Iterator[None]:
    """The teacher is read by the code that reads `model.weights`, whose errors name that section's keys."""
    try:
        yield
    except UserError as error:
        raise UserError(_in_the_teachers_keys(str(error))) from None


def _in_the_teachers_keys(text: str) -> str:
    text = re.sub(r"(?<![\w/.'-])model=", "teacher.name=", text)
    return _KEY_OF_MODEL.sub("teacher.", text).replace("run.dir=", "teacher.weights=")
