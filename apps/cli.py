"""`sslrun COMMAND`. It imports a command only when called, so that help comes at once."""

import importlib
import signal
import sys
import time

from sslrun._version import __version__
from sslrun.errors import UserError, did_you_mean
from sslrun.launch.environment import found_place
from sslrun.launch.failure import describe
from sslrun.runtime.processes import control
from sslrun.runtime.streams import forgiving_streams

COMMANDS = {
    "train": "pretrain, or continue the run in run.dir",
    "check": "try a train config without training: data, a few steps, memory and time",
    "doctor": "test this machine or allocation: devices, collectives, engines and resume",
    "submit": "send a train config to Slurm",
    "pack": "turn a data source into a few large files",
    "evaluate": "score a network: eval=knn, linear, segmentation, finetune and more",
    "compare": "score runs, files and published models on the same images, in one table",
    "embed": "write one feature row for each image",
    "export": "write the backbone for transformers, torchvision, timm or ONNX",
}

USAGE = """\
usage: sslrun COMMAND [key=value ...]

Self-supervised pretraining of image models.

{commands}

examples:
  sslrun train
  sslrun train data=folder data.path=photos model=resnet50 run.dir=runs/photos
  sslrun train --help
"""

_TIME_FOR_FIRST_RANK_S = 10


def main(arguments: list[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    with forgiving_streams():
        return _run(sys.argv[1:] if arguments is None else arguments)


def _run(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE.format(commands="\n".join(f"  {name:10}{job}" for name, job in COMMANDS.items())), end="")
        return 0 if arguments else 2
    if arguments[0] == "--version":
        print(f"sslrun {__version__}")
        return 0
    control.signal = 0  # An earlier command of this process may have been stopped.
    # A scheduler's warning may come during start-up. It must stop the run, not kill it.
    control.listen((signal.SIGUSR1, signal.SIGUSR2))
    place = None
    try:
        place = found_place()
        if arguments[0] not in COMMANDS:
            hint = did_you_mean(arguments[0], COMMANDS)
            raise UserError(f"{arguments[0]!r} is not a command.{hint}\nThe commands are: {', '.join(COMMANDS)}.")
        importlib.import_module(f"sslrun.apps.{arguments[0]}").main(arguments[1:])
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    except Exception as error:
        failure = describe(error)
        if place is not None and place.rank and isinstance(error, UserError):
            # Rank 0 has the same arguments and reports. Leaving first would get it killed.
            time.sleep(_TIME_FOR_FIRST_RANK_S)
        else:
            print(f"error: {failure.message}", file=sys.stderr)
        return failure.exit_status
    return 0
