"""A command line is passed on to Hydra or refused with a UserError, and a path reaches Hydra as it was typed."""

import contextlib
import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser

from sslrun.config.arguments import hydra_arguments
from sslrun.errors import UserError
from tools.fuzz.parsers import Parser

_COMMAND_LINES = (
    "loss=dino\0model.width=8\0+data.path=my photos (1)\\",
    "-m\0seed=1,2\0run.dir=a,'b c'\0--config-dir\0configs",
    "--cfg\0job\0--resolve\0-cp\0.\0--info\0defaults",
    "config=pretrain/simclr\0config.DATA.TRAIN.BATCHSIZE_PER_REPLICA=32\0--epochs=3",
)


def _check(content: bytes) -> None:
    arguments = os.fsdecode(content).split("\0")
    with contextlib.suppress(UserError):
        hydra_arguments(arguments)
    path = arguments[0]
    has_own_meaning = path == "null" or re.fullmatch(r"""~.*|(['"]).*\1""", path, re.DOTALL)
    if not has_own_meaning:
        override = hydra_arguments([f"data.path={path}"])[-1]
        assert OverridesParser.create().parse_override(override).value() == path


ARGUMENTS = Parser(lambda: [line.encode() for line in _COMMAND_LINES], _check)
