"""Sets a process up as one rank of a process group."""

import datetime
import os
import sys

import torch
import torch.distributed as dist

from sslrun import hardware
from sslrun.engines.config import DistributedConfig
from sslrun.errors import UserError
from sslrun.launch.environment import Place


def gpu_count(config: DistributedConfig) -> int:
    """The GPUs that the run may use on this node; 0 means that it runs on the CPU."""
    count = 0 if config.device == "cpu" else torch.cuda.device_count()
    if config.device == "cuda" and not count:
        raise UserError("distributed.device=cuda, but torch finds no GPU.\nCheck the driver and CUDA_VISIBLE_DEVICES.")
    return count


def require_a_gpu_each(ranks: int, gpus: int) -> None:
    if 0 < gpus < ranks:
        raise UserError(
            f"distributed.nproc={ranks} needs a GPU for each rank, and this node has {gpus}.\n"
            f"Set distributed.nproc={gpus}, or distributed.device=cpu."
        )


def enter_group(
    place: Place, store: dist.Store, config: DistributedConfig, one_machine: bool
) -> tuple[torch.device, int]:
    """Returns the rank's device and its share of the cores."""
    if one_machine:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")
    cores, gpus = _share_of_cores(place), gpu_count(config)
    # Beside a GPU the cores are the loader's, and more threads would only wait for each other.
    torch.set_num_threads(_threads(1 if gpus and not config.cpu_offload else cores, place))
    hardware.keep_freed_memory()
    device = torch.device("cpu")
    if gpus:
        # A scheduler may show each rank only its own GPU.
        device = torch.device("cuda", place.local_rank % gpus)
        torch.cuda.set_device(device)
    elif place.world_size > 1:
        hardware.take_turns()
    dist.init_process_group(
        # Flags and offloaded shards stay on the host, so a GPU run has gloo as well.
        "cpu:gloo,cuda:nccl" if gpus else "gloo",
        store=store,
        rank=place.rank,
        world_size=place.world_size,
        timeout=datetime.timedelta(seconds=config.timeout_s),
    )
    return device, cores


def _share_of_cores(place: Place) -> int:
    if "SLURM_CPUS_PER_TASK" in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == place.world_size:
        return min(hardware.cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, hardware.cores() // place.local_size)


def _threads(cores: int, place: Place) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    # For several ranks on a node, torchrun sets it to 1 without being asked.
    by_torchrun = chosen == "1" and place.local_size > 1 and "TORCHELASTIC_RUN_ID" in os.environ
    return int(chosen) if chosen.isdigit() and int(chosen) and not by_torchrun else cores
