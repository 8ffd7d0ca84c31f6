"""`sslrun train`."""

import signal

from sslrun.commands.train import command
from sslrun.config.command_line import App
from sslrun.config.compose import Composed
from sslrun.runtime.processes import control


def job(composed: Composed) -> None:
    run = command.run(command.parse(composed.values))
    # A signal that reached only another process of the job ends this one's sweep too.
    if run.stopped_by and run.stopped_by in signal.Signals.__members__:
        control.signal = signal.Signals[run.stopped_by]


main = App("train", job, numbered=("run.dir",), sweeps_in_run_dir=True, show=print)
