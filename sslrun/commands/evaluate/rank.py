"""Does one rank's part of `evaluate`."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from sslrun.commands.evaluate.config import Job
from sslrun.commands.evaluate.continuing import prepare_or_continue
from sslrun.commands.evaluate.finetune import finetune, run_folder
from sslrun.commands.evaluate.prepare import destination, warn_of_skipped
from sslrun.commands.train.versions import versions
from sslrun.evaluation.context import Context
from sslrun.evaluation.headline import CLASS_AP, IMAGE_SCORES
from sslrun.evaluation.protocols.registry import PROTOCOLS
from sslrun.evaluation.results import write_picture, write_scores
from sslrun.monitor.console import logging_to_console
from sslrun.runtime import comm
from sslrun.weights.network import Network

log = logging.getLogger(__name__)


def evaluate_rank(job: Job, device: torch.device, cores: int) -> str | None:
    """Score the network, and return the file with the result, or None if a fine-tuning has stopped early."""
    with logging_to_console(comm.rank() == 0):
        job, network, context, digest = prepare_or_continue(job, device, cores)
        out = destination(job, digest, ".json")
    result = score(job, network, context, digest)
    if result is None:
        return None
    if comm.rank() == 0:
        result.pop(IMAGE_SCORES, None)
        with logging_to_console(True):
            warn_of_skipped(context, out)
            log.info(f"\n{PROTOCOLS[job.name](job.eval).table(result)}\n")
            if result["caveat"]:
                log.info(f"{result['caveat']}\n")
            if context.picture:
                result["picture"] = _write_picture_beside(out, context.picture)
            write_scores(out, result)
            log.info(f"Wrote {out}")
    comm.barrier()  # A launcher may end all ranks once one has left.
    return str(out)


def score(job: Job, network: Network, context: Context, digest: str) -> dict[str, Any] | None:
    """Run the protocol, after any fine-tuning. Return the result, which only rank 0 has, or None after a stop."""
    training: dict[str, Any] | None = {}
    if job.eval.trains:
        training = finetune(job, network, context, run_folder(job, digest))
    if training is None:
        return None
    with logging_to_console(comm.rank() == 0):
        scores = PROTOCOLS[job.name](job.eval).run(context) | training
    if comm.rank():
        return {}
    if CLASS_AP in scores:
        scores["class_names"] = context.splits.train.classes
    # A protocol may count other classes than those of the images' labels.
    classes = scores.pop("classes", len(context.splits.train.classes))
    return {"protocol": job.name, **scores, "classes": classes, **_circumstances(job, network, context)}


def _write_picture_beside(out: Path, picture: Image.Image) -> str | None:
    """Return the picture's path, or None if it cannot be written, which must not cost the scores."""
    path = out.with_suffix(".png")
    try:
        write_picture(path, picture)
    except OSError as error:
        log.warning(f"Cannot write the picture {str(path)!r}: {error.strerror}.")
        return None
    log.info(f"Wrote {path}")
    return str(path)


def _circumstances(job: Job, network: Network, context: Context) -> dict[str, Any]:
    return {
        "images": context.counts,
        "overlap": context.splits.overlap.counts(),
        "caveat": context.splits.overlap.caveat,
        "skipped": [{"path": name, "reason": reason} for name, reason in context.encoder.skipped.items()],
        "warnings": context.warnings,
        "step": network.step,
        "config": {
            "model": dataclasses.asdict(network.model),
            "data": dataclasses.asdict(context.encoder.data),
            "eval": dataclasses.asdict(job.eval),
            "views": context.views and dataclasses.asdict(context.views),
            "seed": job.seed,
        },
        "versions": versions(context.encoder.precision),
    }
