"""Does one rank's part of `embed`."""

import dataclasses
import logging

import numpy as np
import torch
from torch import Tensor, nn

from sslrun.commands.embed.config import EmbedConfig
from sslrun.commands.embed.room import require_room
from sslrun.commands.evaluate.config import Job
from sslrun.commands.evaluate.prepare import destination, prepare, warn_of_skipped
from sslrun.data.index.labels import with_a_class_for_every_number
from sslrun.data.source import Source
from sslrun.evaluation.context import Context
from sslrun.evaluation.patches.sizing import map_shape
from sslrun.evaluation.results import write_arrays
from sslrun.models.backbone import Backbone
from sslrun.monitor.console import logging_to_console
from sslrun.runtime import comm
from sslrun.runtime.rank_sync import on_first_rank

log = logging.getLogger(__name__)


def embed_rank(job: Job, device: torch.device, cores: int) -> str:
    """Encode the images, and return the file with their features."""
    assert isinstance(job.eval, EmbedConfig)
    with logging_to_console(comm.rank() == 0):
        _, network, context, digest = prepare(job, device, cores)
        out = destination(job, digest, ".npz")
        source = context.source(job.eval.split)
        shape = [context.encoder.width]
        if job.eval.features == "patches":
            shape = _switch_to_patches(context, network.backbone)
        comm.json_from_first_rank(lambda: require_room([len(source), *shape], out))
        indices, flat = context.encode(job.eval.split, np.arange(len(source)))
        features = flat.unflatten(1, shape)

        def write(advance: object) -> dict:
            texts = {
                "paths": [source.name(index) for index in indices.tolist()],
                "skipped": list(context.encoder.skipped),
                "skipped_reasons": list(context.encoder.skipped.values()),
            }
            arrays = {"features": features.numpy(), **_label_arrays(source, indices)}
            write_arrays(out, arrays | {name: np.array(items, str) for name, items in texts.items()})
            return {}

        warn_of_skipped(context, out)
        on_first_rank("Writing", write)
        sizes = " x ".join(f"{size:,}" for size in shape)
        log.info(f"Wrote {len(features):,} rows of {sizes} features to {out}")
    return str(out)


def _label_arrays(source: Source, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return all that the file says about the labels of these images."""
    arrays = {}
    if source.label_values is not None:
        arrays["label_values"] = source.label_values
    if source.ignored_labels is not None:
        arrays["ignored_labels"] = source.ignored_labels[indices]
    if source.label_sets is not None:
        arrays["label_sets"] = source.label_sets[indices]
    else:
        # Sparse ids keep their values, and `classes[labels]` still names each image's class.
        source = with_a_class_for_every_number(source)
    return arrays | {"labels": source.labels[indices].astype(np.int64), "classes": np.array(source.classes, str)}


class _FlatPatches(nn.Module):
    """Gives each image's last feature map as one long vector, which the encoder collects like any other."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone.feature_maps(images)[-1].permute(0, 2, 3, 1).flatten(1)


def _switch_to_patches(context: Context, backbone: Backbone) -> list[int]:
    """Have the context encode patches, and return the rows, columns and width of an image's."""
    size = context.encoder.data.size
    width, rows, columns = map_shape(backbone, size, size)
    context.encoder = dataclasses.replace(context.encoder, network=_FlatPatches(backbone), width=rows * columns * width)
    return [rows, columns, width]
