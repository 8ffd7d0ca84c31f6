"""`sslrun pack`."""

from sslrun.commands.pack import command
from sslrun.config.command_line import App
from sslrun.config.compose import Composed
from sslrun.config.quoting import shell_override
from sslrun.launch.environment import is_first_process
from sslrun.monitor.console import logging_to_console


def job(composed: Composed) -> None:
    config = command.parse(composed.values)
    if not is_first_process():
        return
    with logging_to_console(True, warnings_to_stderr=True):
        pack = command.run(config)
    if pack.skipped:
        print(f"The unreadable images are listed in {str(pack.skipped)!r}.")
    print(f"Train on it with data=packed {shell_override('data.path', pack.folder)}")


main = App("pack", job, command.DEFAULTS)
