"""Reads a list's lines as people and spreadsheets save them, and refuses what is no text."""

import io
import itertools
import json
from collections.abc import Iterable, Iterator

from sslrun.errors import UserError

LONGEST_LINE = 2**20
"""This many characters are also the most in a cell that spans lines."""
_HEAD_LINES = 200
_HEAD_CHARACTERS = 2**21

Row = tuple[int, list[str]]
"""A row is a line number and its cells."""


class TextFile:
    def __init__(self, path: str, key: str, encoding: str | None) -> None:
        self.path = path
        self.key = key
        self._encoding = encoding

    def lines(self) -> Iterator[str]:
        """Yield the file's lines one by one."""
        with self._open() as file:
            try:
                for number in itertools.count(1):
                    line = file.readline(LONGEST_LINE)
                    if not line:
                        return
                    if "\0" in line:
                        raise self.refusal(number, "has a zero byte", "Give text with one image a line.")
                    if len(line) == LONGEST_LINE:
                        raise self.refusal(
                            number,
                            "is a line of over a million characters",
                            "Give text with one image a line, and remove any column of such long cells.",
                        )
                    yield line
            except UnicodeError as error:
                encoding = file.encoding.upper().removesuffix("-SIG")
                raise UserError(
                    f"{self.key}: {self.path!r} is not in {encoding}{_place_of(error)}.\n"
                    'Save it as "CSV UTF-8", or name its encoding, as in data.encoding=cp1252.'
                ) from None

    def refusal(self, line: int, problem: str, cure: str) -> UserError:
        return UserError(f"{self.key}: line {line} of {self.path!r} {problem}.\n{cure}")

    def _open(self) -> io.TextIOWrapper:
        """Open it in UTF-16 or UTF-32 if its first bytes show that, or else in `data.encoding`, or else in UTF-8."""
        file = open(self.path, "rb")  # noqa: SIM115
        encoding: str = json.detect_encoding(file.peek(4))
        if self._encoding and encoding.startswith("utf-8"):
            encoding = self._encoding
        # Once the user has named the encoding, a byte outside it is taken as part of a file's name.
        errors = "surrogateescape" if self._encoding else "strict"
        return io.TextIOWrapper(file, encoding, errors, newline="")


def head_of(lines: Iterable[str]) -> list[str]:
    """Return the first lines, from which the layout is found. Of very long ones there are fewer, to keep that quick."""
    head = []
    characters = 0
    for line in itertools.islice(lines, _HEAD_LINES):
        head.append(line)
        characters += len(line)
        if characters > _HEAD_CHARACTERS:
            break
    return head


def _place_of(error: UnicodeError) -> str:
    """Return the words of a message that say where decoding failed."""
    if not isinstance(error, UnicodeDecodeError):
        return f" ({error})"
    before = error.object[max(0, error.start - 40) : error.start]
    last_line = b"".join(before.splitlines()[-1:])
    return f", after {last_line.decode(errors='replace')!r}"
