"""Splits text or CSV, as people and spreadsheets save it, into rows of cells."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator

from sslrun.data.index import paths
from sslrun.data.sources.text_file import LONGEST_LINE, Row, TextFile, head_of

_LONGEST_TEXT = 8192
"""This is twice the longest path that Linux allows."""
_PADDING = " \t\r\n\xa0\ufeff\u200b\x1a"

_EXTENSION = f"(?:{'|'.join(map(re.escape, paths.EXTENSIONS))})"
_PATH_AND_LABEL = re.compile(
    r"""(?P<quote>["'])(?P<quoted_path>.+?)(?P=quote)(?:\s+(?P<after_quote>.*))?"""
    rf"|(?P<image_path>.+{_EXTENSION})\s+(?P<label>.+)"
    r"|(?P<other_path>.+\S)\s+(?P<number>-?\d+)",
    re.IGNORECASE,
)
_SWALLOWED_ROW = re.compile(rf"[\r\n][^\r\n]*{_EXTENSION}\b", re.IGNORECASE)


class RowReader:
    """Reads a list's rows. Without a delimiter, a row is a path and perhaps a label after a space."""

    delimiters: tuple[str | None, ...] = ("\t", ",", ";", "|", None, " ")
    has_comments = True

    def __init__(self, file: TextFile, resolve: Callable[[str], str | None]) -> None:
        self._file = file
        self._resolve = resolve
        self._head = head_of(line for line in file.lines() if line.strip(_PADDING + ',;"'))
        self._first_rows: dict[str | None, list[list[str]]] = {}
        self.failing_delimiters: list[str | None] = []
        # The module's own limit is below the length of a run-length mask.
        csv.field_size_limit(LONGEST_LINE)

    def first_rows(self, delimiter: str | None) -> list[list[str]]:
        """Return the first rows that are not blank. They end before any that is not valid CSV."""
        if delimiter not in self._first_rows:
            rows = self._first_rows[delimiter] = []
            try:
                for _, cells in self._split(self._head, delimiter):
                    rows.append(cells)
            except csv.Error:
                self.failing_delimiters.append(delimiter)
        return self._first_rows[delimiter]

    def rows(self, delimiter: str | None) -> Iterator[Row]:
        """Yield every row. A quote that is never closed is refused, since it would swallow the rows after it."""
        previous = 0
        cure = "Close the quote, or double it."
        try:
            for line, cells in self._split(self._file.lines(), delimiter):
                if line > previous + 1 and any(_SWALLOWED_ROW.search(c) and not self._resolve(c) for c in cells):
                    raise self._file.refusal(previous + 1, "opens a quote that takes in the next rows", cure)
                previous = line
                yield line, cells
        except csv.Error as error:
            if "field limit" in str(error):
                cure = "Close its quote if that is open, or else remove the column."
                raise self._file.refusal(previous + 1, "starts a cell of over a million characters", cure) from None
            raise self._file.refusal(previous + 1, f"is not valid CSV ({error})", cure) from None

    def _split(self, lines: Iterable[str], delimiter: str | None) -> Iterator[Row]:
        if delimiter is None:
            yield from enumerate(map(self._split_text, lines), 1)
            return
        reader = csv.reader((line.lstrip("\ufeff") for line in lines), delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            yield reader.line_num, [cell.strip(_PADDING) for cell in cells]

    def _split_text(self, line: str) -> list[str]:
        line = line.strip(_PADDING)
        if paths.named_as_image(line) or len(line) > _LONGEST_TEXT:
            return [line]
        match = _PATH_AND_LABEL.fullmatch(line)
        if not match:
            return [line]
        quote = match["quote"]
        if quote:
            label = match["after_quote"] or ""
            return [match["quoted_path"].replace(2 * quote, quote), label.strip("\"'")]
        if match["image_path"]:
            return [match["image_path"], match["label"].strip('"')]
        if self._resolve(line):  # The number is part of the file's name.
            return [line]
        return [match["other_path"], match["number"]]
