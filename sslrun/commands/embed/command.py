"""`sslrun embed`: encode images with a frozen network, and write their features as .npz."""

import functools
from collections.abc import Sequence
from pathlib import Path

from sslrun.commands.embed.config import EmbedConfig
from sslrun.commands.evaluate.config import Job, job_defaults, parse_job
from sslrun.config.schema import Values

_SCHEMAS = {"embed": EmbedConfig}
DEFAULTS = job_defaults(_SCHEMAS)


def parse(values: Values, typed_keys: Sequence[str] = ()) -> Job:
    """Return the final config, or raise a UserError. `typed_keys` are those that the user has overridden."""
    return parse_job(values, typed_keys, _SCHEMAS, ".npz")


def run(job: Job) -> Path:
    """Return the file with the features."""
    # These import torch, for which help and the errors of `parse` should not wait.
    from sslrun.commands.embed.rank import embed_rank
    from sslrun.launch.start import run_on_ranks

    return Path(run_on_ranks(functools.partial(embed_rank, job), job.distributed))
