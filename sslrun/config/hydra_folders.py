"""Lets `hydra.run.dir` and `hydra.sweep.dir` place the runs. Without them, Hydra gets no folder of its own."""

import os
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from sslrun.config.schema import defaults_of, escape_interpolations
from sslrun.launch.environment import is_first_process
from sslrun.launch.failure import tell
from sslrun.run_folder import RunConfig

UNPLACED = {"run": {"dir": "."}, "sweep": {"dir": "${run.dir}", "subdir": "."}}
"""This is sslrun's option of Hydra's group `hydra/output`. The user's files and overrides come after it."""


def is_placed(hydra_node: Any) -> bool:
    """Return whether the user has given Hydra a folder for this job."""
    section = _section(hydra_node)
    return _as_written(hydra_node[section])["dir"] != UNPLACED[section]["dir"]


def place_run(config: DictConfig, hydra_node: Any) -> bool:
    """Make Hydra's folder the `run.dir`, unless that is set too. Return whether it did."""
    if not is_placed(hydra_node) or not isinstance(config.run, DictConfig):
        return False
    section = _section(hydra_node)
    folder = os.path.normpath(hydra_node.runtime.get("output_dir") or hydra_node.run.dir)
    if _as_written(config.run)["dir"] != defaults_of(RunConfig)["dir"]:
        lies_in_the_run = Path(os.path.abspath(folder)).is_relative_to(os.path.abspath(str(config.run.dir)))
        if is_first_process() and not lies_in_the_run:
            tell(f"warning: both run.dir and hydra.{section}.dir are set, and run.dir places the run.")
        return False
    if section == "sweep" and _as_written(hydra_node.sweep)["subdir"] == UNPLACED["sweep"]["subdir"]:
        folder = os.path.join(folder, str(hydra_node.job.num))
    config.run.dir = escape_interpolations(folder)
    return True


def _section(hydra_node: Any) -> str:
    return "run" if OmegaConf.is_missing(hydra_node.job, "num") else "sweep"  # Only a sweep numbers its jobs.


def _as_written(node: DictConfig) -> Any:
    return OmegaConf.to_container(node, resolve=False)
