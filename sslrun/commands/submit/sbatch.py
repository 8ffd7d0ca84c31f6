"""The text of a job's sbatch script."""

import re
import shlex
import sys
from pathlib import Path

from sslrun.commands.submit.config import ClusterConfig
from sslrun.config.schema import Config
from sslrun.errors import UserError

_SCRIPT = """\
#!/bin/bash
{directives}

set -e
{setup}
set +e

run_dir={run_dir}
# A node's Slurm name need not resolve, so the ranks meet at its address.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')
export MASTER_ADDR
unset MASTER_PORT RANK WORLD_SIZE

# Preemption and scancel send SIGTERM. The ranks save on it, and Slurm decides about requeueing.
trap 'terminated=1' TERM

for ((restarts = 0; ; restarts++)); do
    {command}
    status=$?
    # Status 2 is a wrong config or wrong data, which no restart cures.
    if ((status == 0 || status == 2 || restarts >= {max_restarts})) || [[ $terminated ]]; then
        break
    fi
    echo "Restart $((restarts + 1)) of {max_restarts}, from the last checkpoint."
done

[[ $terminated ]] && exit "$status"

says() {{ grep -qs "$1" "$run_dir/status.json"; }}
if ((status == 0)); then
    # SIGUSR1 warns of the time limit. A preemption with a grace time signals the ranks alone.
    if says '"reason": "SIGUSR1"' ||
        {{ says '"state": "stopped"' && scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; }}; then
        scontrol requeue "$SLURM_JOB_ID" || status=1
    fi
elif ! says '"state": "failed"' && ! says '"state": "finished"'; then
    # No rank lived to say so. The lock shows that the run is not another job's.
    step=$(grep -os '"step": [0-9]*' "$run_dir/status.json" || echo '"step": 0')
    # The status must still tell that there was a checkpoint, or a run that has lost them would start again.
    saved=
    if says '"saved": true' ||
        {{ ! says '"state": "running"' && ! says '"step": 0,' && [[ -s $run_dir/metrics.jsonl ]]; }}; then
        saved=', "saved": true'
    fi
    failed='{{"state": "failed", '$step', "reason": "see slurm.log"'$saved'}}'
    (flock -w 2 9 && echo "$failed" > "$run_dir/status.json") 9>> "$run_dir/.lock"
fi
exit "$status"
"""


def limit_in_seconds(limit: str) -> int:
    """Return a time limit in seconds, from one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", limit)
    if match is None:
        raise UserError(f"cluster.time={limit!r} is not a time.\nWrite minutes, H:MM:SS or D-HH:MM:SS.")
    parts = [int(part) for part in match[2].split(":")]
    units = [60, 1]
    if match[1] or len(parts) == 3:
        units = [3600, 60, 1]
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def sbatch_script(config: Config, cluster: ClusterConfig, frozen_config: Path) -> str:
    """Return the job's script. `config` has its numbers of nodes and ranks filled in, and `cluster` its GPUs."""
    if 0 < limit_in_seconds(cluster.time) <= cluster.signal_before_s:
        raise UserError(
            f"cluster.time={cluster.time} leaves no time before cluster.signal_before_s={cluster.signal_before_s}.\n"
            "A bare number is minutes."
        )
    cpus = cpus_per_task(cluster)
    try:
        container = shlex.split(cluster.container or "")
    except ValueError as error:
        raise UserError(f"cluster.container={cluster.container!r} is not a command: {error}.") from None
    python = cluster.python or ("python" if container else sys.executable)
    lines = [
        # srun does not inherit the job's cores for each task in every version of Slurm.
        ["srun", "--kill-on-bad-exit=1", f"--cpus-per-task={cpus}"],
        [*container, python, "-m", "sslrun", "train"],
        ["--config-path", str(frozen_config.parent), "--config-name", frozen_config.stem],
    ]
    return _SCRIPT.format(
        directives="\n".join(_directives(config, cluster, cpus)),
        setup="\n".join(cluster.setup) or "# cluster.setup is empty.",
        run_dir=shlex.quote(config.run.dir),
        command=" \\\n        ".join(map(shlex.join, lines)),
        max_restarts=config.distributed.max_restarts,
    )


def cpus_per_task(cluster: ClusterConfig) -> int:
    if cluster.cpus_per_task:
        return cluster.cpus_per_task
    if cluster.gpus_per_node:
        return 8
    return 1


def log_path(config: Config) -> Path:
    return Path(config.run.dir) / "slurm.log"


def _directives(config: Config, cluster: ClusterConfig, cpus: int) -> list[str]:
    gpus = ":".join(filter(None, ["gpu", cluster.gpu_type, str(cluster.gpus_per_node)]))
    options = [
        ("cluster.job_name", "job-name", cluster.job_name or Path(config.run.dir).name),
        ("cluster.partition", "partition", cluster.partition),
        ("cluster.account", "account", cluster.account),
        ("cluster.qos", "qos", cluster.qos),
        ("cluster.constraint", "constraint", cluster.constraint),
        ("cluster.time", "time", cluster.time),
        ("distributed.nnodes", "nodes", config.distributed.nnodes),
        ("distributed.nproc", "ntasks-per-node", config.distributed.nproc),
        # All of a node's ranks see its GPUs, as NCCL needs, and each takes the one of its local rank.
        ("cluster.gpu_type", "gres", gpus if cluster.gpus_per_node else None),
        ("cluster.cpus_per_task", "cpus-per-task", cpus),
        ("cluster.mem_gb", "mem", None if cluster.mem_gb is None else f"{cluster.mem_gb}G"),
        ("cluster.signal_before_s", "signal", f"USR1@{cluster.signal_before_s}"),
        ("run.dir", "output", _file_pattern(str(log_path(config)))),
        ("run.dir", "open-mode", "append"),
    ]
    lines = [_directive(key, name, str(value)) for key, name, value in options if value is not None]
    lines.append("#SBATCH --requeue")
    for option in cluster.sbatch:
        match = re.fullmatch(r"(?:--)?([a-z][a-z0-9-]*)(?:=(.*))?", option, re.DOTALL)
        if match is None:
            raise UserError(f"cluster.sbatch: {option!r} is not --name or --name=value.")
        if match[2] is None:
            lines.append(f"#SBATCH --{match[1]}")
        else:
            lines.append(_directive("cluster.sbatch", match[1], match[2]))
    return lines


def _file_pattern(path: str) -> str:
    """Escape a log's path. Slurm expands % in it, unless it has a backslash, which then needs escaping itself."""
    if "\\" in path:
        return path.replace("\\", "\\\\")
    return path.replace("%", "%%")


def _directive(key: str, name: str, value: str) -> str:
    if re.search(r"[\n\r\0]", value):
        raise UserError(f"{key}: {value!r} has a line break, which an sbatch directive cannot hold.")
    # sbatch has its own quoting: it expands nothing, and a backslash escapes the next character.
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"
