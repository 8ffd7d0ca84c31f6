"""`sslrun compare`."""

import logging

from sslrun.commands.compare import command
from sslrun.config.command_line import App
from sslrun.config.compose import Composed
from sslrun.config.path_lists import with_quoted_items
from sslrun.monitor.console import logging_to_console

log = logging.getLogger(__name__)


def job(composed: Composed) -> None:
    config = command.parse(composed.values, composed.typed_keys)
    with logging_to_console(True):
        out = command.run(config)
        log.info(f"Wrote {out}")


def main(arguments: list[str]) -> None:
    app = App("compare", job, command.DEFAULTS, numbered=("out", "eval.dir"))
    app([with_quoted_items(argument, "compare.models") for argument in arguments])
