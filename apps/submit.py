"""`sslrun submit`."""

import sys

from sslrun.commands.submit import command
from sslrun.config.command_line import App
from sslrun.config.compose import Composed
from sslrun.monitor.console import logging_to_console


def job(composed: Composed) -> None:
    config = command.parse(composed.values)
    with logging_to_console(True, warnings_to_stderr=True):
        submission = command.run(config)
    if submission.job is None:
        print(submission.script, end="")
        return
    print(f"Submitted job {submission.job}")
    print(f"Asked for: {submission.request}")
    print(f"Script: {submission.script_path}")
    print(f"Log: {submission.log_path}")
    if submission.exceeded_limit:
        print(
            f"warning: Slurm holds job {submission.job} for the reason {submission.exceeded_limit}: "
            "it asks for more than it may have.\n"
            f"Run `scancel {submission.job}`, and submit it with less or to another cluster.partition.",
            file=sys.stderr,
        )


main = App("submit", job, command.DEFAULTS, numbered=("run.dir",), sweeps_in_run_dir=True, show=print)
