"""Checks a config on the login node, freezes it into the run folder, and submits it."""

import dataclasses
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from sslrun.config.schema import Config, to_yaml
from sslrun.errors import UserError
from sslrun.files import write_atomically
from sslrun.launch.config import ClusterConfig
from sslrun.launch.sbatch import log_path, sbatch_script
from sslrun.run.plan import make_plan
from sslrun.run_folder import RunFolder


def submit(config: Config, cluster: ClusterConfig) -> None:
    world_size = _settle_ranks(config, cluster)
    folder = RunFolder(config.run.dir)
    frozen = to_yaml(dataclasses.asdict(config))
    # Named by content, so that a later submission cannot change a job that is still queued.
    name = hashlib.sha256(f"{frozen}{cluster}".encode(errors="backslashreplace")).hexdigest()[:8]
    frozen_path = folder.path / "submitted" / f"job-{name}.yaml"
    script = sbatch_script(config, cluster, frozen_path)
    plan = make_plan(config, world_size)
    for warning in plan.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if cluster.dry_run:
        print(script, end="")
        return
    if shutil.which("sbatch") is None:
        raise UserError(
            "sbatch is not on the PATH.\nSubmit from a login node, or see the script with cluster.dry_run=true."
        )
    script_path = frozen_path.with_suffix(".sbatch")
    with folder.locked():
        frozen_path.parent.mkdir(exist_ok=True)
        write_atomically(frozen_path, frozen)
        write_atomically(script_path, script)
        if not folder.config.exists():
            write_atomically(folder.config, to_yaml(config.stored()))
    print(f"Submitted job {_sbatch(script_path)}\nScript: {script_path}\nLog: {log_path(config)}")


def _settle_ranks(config: Config, cluster: ClusterConfig) -> int:
    """From the request alone: the login node's hardware says nothing about the job's. Returns the world size."""
    distributed = config.distributed
    distributed.nnodes = distributed.nnodes or 1
    distributed.nproc = distributed.nproc or cluster.gpus_per_node or 1
    if cluster.gpus_per_node is None:
        cluster.gpus_per_node = 0 if distributed.device == "cpu" else distributed.nproc
    if cluster.gpus_per_node < distributed.nproc and (cluster.gpus_per_node or distributed.device == "cuda"):
        raise UserError(
            f"distributed.nproc={distributed.nproc} needs a GPU for each rank, and "
            f"cluster.gpus_per_node={cluster.gpus_per_node}."
        )
    if distributed.device == "auto":
        # A job that was promised GPUs must fail without them, not crawl on the CPU.
        distributed.device = "cuda" if cluster.gpus_per_node else "cpu"
    return distributed.nnodes * distributed.nproc


def _sbatch(script: Path) -> str:
    result = subprocess.run(["sbatch", "--parsable", str(script)], capture_output=True, text=True, check=False)
    if result.returncode:
        raise UserError(
            f"Slurm refused the job:\n{result.stderr.strip()}\n"
            f"Check the cluster keys; cluster.gpus_per_node=0 asks for no GPU. The script is {str(script)!r}."
        )
    return result.stdout.strip().partition(";")[0]
