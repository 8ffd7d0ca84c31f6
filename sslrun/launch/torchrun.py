"""Lets the ranks save when torchrun ends before them.

torchrun passes on only the signals of its option --signals-to-handle, and dies of any other, such as SIGUSR1.
"""

import os
import signal
import threading
import time

from sslrun.launch.environment import Place
from sslrun.launch.failure import tell

_LONGEST_SAVE_S = 120
_POLL_INTERVAL_S = 0.5
_SIGNALS_OPTION = "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2"


def stop_when_torchrun_ends(place: Place, timeout_s: float) -> None:
    """Treat the end of torchrun as SIGTERM, and end this process if it then fails to stop in time."""
    arguments = (os.getppid(), place, min(timeout_s, _LONGEST_SAVE_S))
    threading.Thread(target=_watch, args=arguments, name="watch torchrun", daemon=True).start()


def _watch(torchrun: int, place: Place, patience_s: float) -> None:
    while os.getppid() == torchrun:
        time.sleep(_POLL_INTERVAL_S)
    if place.local_rank == 0:
        tell(f"warning: torchrun has ended. Its ranks have {patience_s:g} seconds to save and stop.")
    else:
        # One rank's signal stops them all, which must not happen before the rank that tells why has looked.
        time.sleep(2 * _POLL_INTERVAL_S)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(patience_s)
    tell(f"error: Rank {place.rank} did not stop within {patience_s:g} seconds of the end of torchrun.")
    os._exit(1)


def warn_if_sigusr1_cannot_save() -> None:
    """Warn in a Slurm job unless torchrun passes on SIGUSR1. With cgroups, Slurm kills whatever outlives a task."""
    if "SIGUSR1" in os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", ""):
        return
    if "SLURM_JOB_ID" in os.environ:
        tell(
            "warning: SIGUSR1 would end torchrun, and Slurm may then kill the ranks before they have saved.\n"
            f"Give torchrun {_SIGNALS_OPTION}, or start the ranks with srun alone."
        )
