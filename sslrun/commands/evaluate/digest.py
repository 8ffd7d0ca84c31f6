"""Hashes all that decides a result. The digest names the result's file, and the folder of a fine-tuning.

A stopped fine-tuning must find its folder again under a later release. So only the keys that are listed here always
count, and any other key counts once it departs from its default, and from the value that it had before it was a key.
"""

import dataclasses
import hashlib
import json
from typing import Any

from sslrun.commands.evaluate.config import Job
from sslrun.config.schema import defaults_of, former_values, settings_of
from sslrun.config.validate import fill
from sslrun.data.bands.settle import RGB_KEYS
from sslrun.data.config import DataConfig
from sslrun.data.views.config import ViewsConfig
from sslrun.optim.config import OptimConfig
from sslrun.runtime import comm
from sslrun.training.config import TrainConfig
from sslrun.weights.network import Network

_ALWAYS_COUNTED = {
    "data": "name size mean std label_column dataset split fraction fraction_seed",
    "views": """
        global_count global_scale stages local_count local_size local_scale ratio flip_p jitter_p brightness contrast
        saturation hue grayscale_p blur_p blur_sigma solarize_p vertical_flip_p quarter_turn_p
    """,
    "model": """
        name weights width stem zero_init_residual patch_size depth registers layer_scale sincos drop_path heads
        mlp_width swiglu qkv_bias norm_eps pooling position_grid position_antialias rope_base rope_rescale arch options
    """,
    "optim": """
        name lr base_lr lr_scaling warmup_fraction final_lr_fraction weight_decay final_weight_decay layer_decay
        patch_lr_factor bias_lr_factor constant_lr clip_norm momentum trust trust_clip betas eps
    """,
    "train": "batch_size epochs steps precision",
    "eval": """
        k temperature lrs augment epochs probe_batch_size weight_decay held_out shots seeds classifier costs recall_at
        head ignore_index bank_size bank_images split images features
    """,
}
"""These lists are final. A new key is not added to them."""


def result_digest(job: Job, network: Network, data: DataConfig, images: list[Any]) -> str:
    """Return eight hexadecimal digits, the same on all ranks. `images` tells these images from any others."""
    protocol = _counted("eval", _decisive(job.eval), _own_defaults(job.eval))
    data_keys = _counted("data", _decisive(data), defaults_of(DataConfig) | RGB_KEYS)
    data_keys = _counted("data", data_keys, former_values(DataConfig) | RGB_KEYS)
    views = job.views and _counted("views", job.views, defaults_of(ViewsConfig))
    model = _counted("model", dataclasses.asdict(network.model), _own_defaults(network.model))
    settings = [job.name, protocol, [data_keys, *images], views, job.precision, job.seed, model]
    settings += [_training(job), network.checksum]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    return comm.from_first_rank(digest.digest).hex()[:8]


def _training(job: Job) -> list[Any]:
    """Return the values that alter the result of a fine-tuning."""
    if not job.training:
        return []
    # Later keys of the loss are not in its file, and so are here only if somebody has set them.
    values = [job.training["loss"]]
    for name, schema in (("optim", OptimConfig), ("train", TrainConfig)):
        section = fill(schema, job.training[name], name)
        values.append(_counted(name, _decisive(section), defaults_of(schema)))
    return values


def _decisive(section: Any) -> dict[str, Any]:
    """Return the keys of a section that alter a result, with their values."""
    return {key: value for key, value, rules in settings_of(section) if not rules.operational}


def _own_defaults(section: Any) -> dict[str, Any]:
    """Return the defaults of the keys that sslrun declares. Those that a user's subclass adds always count."""
    schemas = [schema for schema in type(section).__mro__ if schema.__module__.startswith("sslrun.")]
    return defaults_of(schemas[0])


def _counted(section: str, values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    always = _ALWAYS_COUNTED[section].split()
    return {key: value for key, value in values.items() if key in always or defaults.get(key, ...) != value}
