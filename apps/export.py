"""`sslrun export`."""

from sslrun.commands.export import command
from sslrun.config.command_line import App
from sslrun.config.compose import Composed
from sslrun.launch.environment import is_first_process
from sslrun.monitor.console import logging_to_console


def job(composed: Composed) -> None:
    config = command.parse(composed.values, composed.typed_keys)
    if not is_first_process():
        return
    with logging_to_console(True):
        command.run(config).announce()


main = App("export", job, numbered=("out",))
