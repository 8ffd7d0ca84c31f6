"""Names the parsers. Each is imported only on demand, because atheris instruments a module as it is imported."""

import importlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

PARSERS = {
    "headers": "images",
    "tiff": "images",
    "dicom": "images",
    "table": "sources",
    "json": "sources",
    "tar": "sources",
    "zip": "sources",
    "parquet": "sources",
    "class_list": "class_list",
    "arguments": "arguments",
}
"""This gives the module of each parser, which holds it under the same name in capitals."""


class Parser(NamedTuple):
    seeds: Callable[[], Iterable[bytes]]
    """It makes the valid inputs from which fuzzing starts."""
    check: Callable[[bytes], None]
    """It raises an exception unless the input is read as it should be, or refused in the documented way."""


def parser_named(name: str) -> Parser:
    return getattr(importlib.import_module(f"tools.fuzz.{PARSERS[name]}"), name.upper())
