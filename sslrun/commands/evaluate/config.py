"""Turns the composed values of `evaluate` and `embed` into a checked job."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sslrun.checkpoint.config import CheckpointConfig
from sslrun.config.network import take_network
from sslrun.config.parse import absolute_path
from sslrun.config.schema import Config, defaults_of
from sslrun.config.validate import UnknownKey, fill
from sslrun.data.config import SMALL_IMAGE_SIDE, DataConfig
from sslrun.data.datasets import NO_DATASETS, Datasets
from sslrun.data.images.pixel_format import FORMAT_KEYS
from sslrun.data.views.config import ViewsConfig
from sslrun.engines.config import DistributedConfig
from sslrun.errors import UserError, not_an_option
from sslrun.evaluation.protocols.base import EncodingConfig
from sslrun.monitor.config import MonitorConfig
from sslrun.optim.config import OptimConfig
from sslrun.plugins import is_plugin
from sslrun.settings import frozen_copy, rules_of
from sslrun.training.config import TrainConfig
from sslrun.weights.config import NetworkChoice

Schemas = Mapping[str, type[EncodingConfig]]
"""This gives the `eval` keys for each `eval.name` that a command accepts."""

_TRAINING_SECTIONS = ("loss", "optim", "train", "checkpoint", "monitor")
_OF_THE_VALIDATION_IMAGES = ("val_labels", "val_label_column", "val_positions", "val_root", "val_split", "val_masks")
_OF_THE_NETWORK = (*FORMAT_KEYS, "estimate_normalization")
_NOT_FROM_THE_RUN = ("fraction", "fraction_seed", "workers", "cache_mb", "download", *_OF_THE_NETWORK)
"""These keys of `data` served that training, on its machine, or else come with the network."""


@dataclass(frozen=True)
class Job:
    name: str
    """This is the protocol's name, or `embed`."""
    eval: EncodingConfig
    network: NetworkChoice
    data: DataConfig
    names_images: bool
    """If this is false, the images are those of the run."""
    views: dict[str, Any] | None
    training: dict[str, Any]
    """These are the further sections of a fine-tuning."""
    precision: str
    distributed: DistributedConfig
    out: str | None
    datasets: Datasets = NO_DATASETS
    names_ignore_index: bool = False
    about_images: dict[str, Any] = dataclasses.field(default_factory=dict)
    """These keys of `data` serve a network that has no pixel format of its own."""

    @property
    def seed(self) -> int:
        return self.network.seed

    def with_ignore_index_of(self, run_config: dict[str, Any] | None) -> "Job":
        """Return the job with the run's `eval.ignore_index`, if it takes the run's masks and names no other."""
        takes_masks = self.eval.reads_masks and not (self.names_images or self.data.masks)
        if run_config is None or not takes_masks or self.names_ignore_index or "ignore_index" not in run_config["eval"]:
            return self
        return dataclasses.replace(self, eval=frozen_copy(self.eval, ignore_index=run_config["eval"]["ignore_index"]))

    def data_for(self, preprocessing: dict[str, Any], of_the_run: dict[str, Any] | None) -> DataConfig:
        """Return the data config with the network's preprocessing and, unless others are named, the run's images."""
        inherited = {}
        if of_the_run and not self.names_images:
            inherited = of_the_run
        if self.data.val_path:  # These describe the validation images that it replaces.
            inherited = {key: value for key, value in inherited.items() if key not in _OF_THE_VALIDATION_IMAGES}
        unset = [key for key, default in defaults_of(DataConfig).items() if getattr(self.data, key) == default]
        kept = {key: inherited[key] for key in unset if key in inherited and key not in _NOT_FROM_THE_RUN}
        data = frozen_copy(self.data, **(kept | preprocessing))
        if not self.eval.reads_masks:
            data = frozen_copy(data, masks=None, val_masks=None)  # A fine-tuning would otherwise check and score them.
        data.check()
        return data

    def views_for(self, size: int) -> ViewsConfig | None:
        if self.views is None:
            return None
        scale = self.views.get("global_scale") or ([0.6, 1.0] if size <= SMALL_IMAGE_SIDE else [0.08, 1.0])
        return fill(ViewsConfig, self.views | {"global_scale": scale}, "views")


def job_defaults(schemas: Schemas) -> dict[str, Any]:
    """Return the defaults that configs/evaluate.yaml, configs/embed.yaml and a recipe in configs/eval name."""
    images = {"data": defaults_of(DataConfig) | {"name": None}, "distributed": defaults_of(DistributedConfig)}
    one_plain_view = {"global_count": 1, "global_scale": None, "jitter_p": 0.0, "grayscale_p": 0.0}
    training = {"optim": OptimConfig, "train": TrainConfig, "checkpoint": CheckpointConfig, "monitor": MonitorConfig}
    defaults: dict[str, Any] = {
        "encoding_defaults": {"out": None, **defaults_of(Config), **images, "train": {"precision": "fp32"}},
        "crop_and_flip_defaults": {"views": defaults_of(ViewsConfig) | one_plain_view},
        "finetuning_defaults": {name: defaults_of(schema) for name, schema in training.items()},
    }
    for name, schema in schemas.items():
        defaults[f"eval_{name}_defaults"] = {"eval": {"name": name, **defaults_of(schema)}}
    return defaults


def parse_job(values: dict[str, Any], typed_keys: Sequence[str], schemas: Schemas, suffix: str) -> Job:
    """Return the final config of a command whose `out` ends in `suffix`. A typed key without effect is refused."""
    values = copy.deepcopy(values)
    network = take_network(values, typed_keys)
    name, protocol = _take_protocol(schemas, values.pop("eval", None))
    data, names_images = _take_data(values.pop("data", {}))
    training = {key: values.pop(key, {}) for key in _TRAINING_SECTIONS if protocol.trains}
    if training:
        _require_classifier(training["loss"])
    job = Job(
        name,
        frozen_copy(protocol),
        network,
        frozen_copy(data),
        names_images,
        views=values.pop("views", None) if protocol.takes_views else None,
        training=training,
        precision="fp32" if training else _take_precision(values.pop("train", {}), name, typed_keys),
        distributed=frozen_copy(fill(DistributedConfig, values.pop("distributed", {}), "distributed")),
        out=_take_out(values.pop("out", None), suffix),
        names_ignore_index="eval.ignore_index" in typed_keys,
    )
    values.pop("seed", None)
    if values:
        raise UnknownKey(next(iter(values)), ["out", "seed", "run", "model", "data", "eval", "distributed"])
    views = job.views_for(DataConfig.size)
    if views and views.count > 1:
        raise UserError(f"eval={name} takes one view of an image.\nSet views.global_count=1 and views.local_count=0.")
    protocol.check(typed_keys)
    if not protocol.uses_views():
        return dataclasses.replace(job, views=None)
    return job


def _take_protocol(schemas: Schemas, section: Any) -> tuple[str, EncodingConfig]:
    name = str(section.pop("name", None) if isinstance(section, dict) else section)
    if name not in schemas:
        raise not_an_option("eval", name, schemas)
    protocol = fill(schemas[name], section, "eval")
    _make_paths_absolute(protocol, "eval")
    return name, protocol


def _make_paths_absolute(section: Any, name: str) -> None:
    for field in dataclasses.fields(section):
        if rules_of(field).path:
            setattr(section, field.name, absolute_path(f"{name}.{field.name}", getattr(section, field.name)))


def _require_classifier(loss: Any) -> None:
    name = str(loss.get("name") if isinstance(loss, dict) else loss)
    if name != "supervised" and not is_plugin(name):
        raise UserError(f"eval=finetune scores a classifier, and loss={name} trains none.\nLeave out loss.")


def _take_data(section: Any) -> tuple[DataConfig, bool]:
    """Return the `data` keys, and whether they name any images. A path alone means a folder."""
    named = None
    if isinstance(section, dict):
        named = section.get("name")
        if not named and section.get("path") is not None:
            named = "folder"
        section = section | {"name": named or "demo"}
    data = fill(DataConfig, section, "data")
    _make_paths_absolute(data, "data")
    if named:
        data.check()
    return data, bool(named)


def _take_precision(section: Any, name: str, typed_keys: Sequence[str]) -> str:
    """Return `train.precision`. A data group may bring other `train` keys, but typing one is a mistake."""
    for key in typed_keys:
        if key.startswith("train.") and key != "train.precision":
            raise UserError(f"{key} has no effect on {name}, which trains no network.\nIts keys begin with `eval.`.")
    return fill(TrainConfig, section, "train").precision


def _take_out(out: Any, suffix: str) -> str | None:
    if out is None:
        return None
    path = absolute_path("out", str(out))
    if path is not None and not path.lower().endswith(suffix):
        raise UserError(f"out={out!r} must be a file whose name ends in {suffix}.")
    return path
