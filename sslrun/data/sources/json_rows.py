"""Turns JSON into a header and rows of cells: JSON Lines, an array of records, or COCO's annotations."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sslrun.data.index import paths
from sslrun.data.sources.list_columns import LABEL_HEADERS, headed
from sslrun.data.sources.text_file import Row, TextFile, head_of
from sslrun.errors import UserError, brief

_ENDINGS = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(rb'[\s\0\xbb\xbf\xef\xfe\xff]*[\[{"]')
"""The first bracket or quote may follow a byte order mark, and in UTF-16 or UTF-32 also zeros."""
LARGEST_DOCUMENT = 2**31
"""A document is parsed whole, and JSON Lines one line at a time."""
_FIRST_RECORDS = 200
_MOST_FIELDS = 10_000
_BULKY_FIELDS = ("segmentation", "keypoints")

Record = tuple[int, Any]
"""A record has the number of its line, or its place in a document."""


def is_json(file: TextFile) -> bool:
    """Return whether a list is JSON. Its name does not settle that, because a text list may have any name."""
    return file.path.lower().endswith(_ENDINGS) and _JSON_START.match(paths.start_of(file.path)) is not None


class JsonRows:
    """The columns are the fields of the first records. The field `b` of an object `a` is the column `a.b`."""

    delimiters: tuple[str | None, ...] = (",",)
    has_comments = False

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self.failing_delimiters: list[str | None] = []
        self._document = None
        if file.path.lower().endswith(".json"):
            self._document = _records_of_document(file)
        count = _FIRST_RECORDS
        if self._document is None:
            count = len(head_of(line for line in file.lines() if line.strip()))
        first = [self._fields(record) for record in itertools.islice(self._records(), count)]
        names = [name for fields in first for name in fields]
        self._header = list(dict.fromkeys([*names, *self._late_labels(names)]))[:_MOST_FIELDS]
        self._first_rows = [self._header, *map(self._cells, first)]

    def first_rows(self, delimiter: str | None) -> list[list[str]]:
        return self._first_rows

    def rows(self, delimiter: str | None) -> Iterator[Row]:
        yield 0, self._header
        for record in self._records():
            yield record[0], self._cells(self._fields(record))

    def _late_labels(self, names: list[str]) -> list[str]:
        """Return a field of labels that only later records have, as when the unlabelled images come first."""
        if headed(names, LABEL_HEADERS):
            return []
        for _, content in self._records():
            late = [name for name in content if name in LABEL_HEADERS] if isinstance(content, dict) else []
            if late:
                return late
        return []

    def _records(self) -> Iterator[Record]:
        if self._document is not None:
            yield from enumerate(self._document, 1)
            return
        for number, line in enumerate(self._file.lines(), 1):
            text = line.lstrip("\ufeff").strip()
            if not text:
                continue
            try:
                yield number, json.loads(text)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is too deep or too large")
                raise self._file.refusal(
                    number, f"is not valid JSON ({reason})", 'Give one record a line, such as {"file_name": "1.jpg"}.'
                ) from None

    def _fields(self, record: Record) -> dict[str, str]:
        number, content = record
        if isinstance(content, str):
            return {"path": content}
        if not isinstance(content, dict):
            raise self._file.refusal(number, "is no JSON object", 'Give records such as {"file_name": "1.jpg"}.')
        fields = {}
        for name, value in content.items():
            if isinstance(value, dict):
                fields.update({f"{name}.{inner}": _text(item) for inner, item in value.items()})
            else:
                fields[name] = _text(value)
        return fields

    def _cells(self, fields: dict[str, str]) -> list[str]:
        return [fields.get(name, "") for name in self._header]


def _text(value: Any) -> str:
    """Return a value as a CSV file would hold it. What is nested further is of no use as a label."""
    if value is None or isinstance(value, dict):
        return ""
    if isinstance(value, list):
        return json.dumps([item for item in value if isinstance(item, str | int | float)])
    return str(value).strip()


def _records_of_document(file: TextFile) -> list[Any] | None:
    """Return the records of a JSON document, or None if the file holds JSON Lines."""
    where = f"{file.key}: {file.path!r}"
    if os.path.getsize(file.path) > LARGEST_DOCUMENT:
        raise UserError(f"{where} is a JSON document of over 2 GiB.\nSave it as JSON Lines, in a .jsonl file.")
    try:
        document = json.loads(Path(file.path).read_bytes(), object_hook=_without_outlines)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        raise file.refusal(error.lineno, f"is not valid JSON ({error.msg})", "Correct it, or give CSV.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} cannot be read as JSON in UTF-8: {brief(error)}.") from None
    if isinstance(document, list):
        return document
    if not (isinstance(document, dict) and isinstance(document.get("images"), list)):
        raise UserError(
            f"{where} is JSON, but neither an array of records nor COCO's annotations.\n"
            "Give one of those, JSON Lines or CSV. For VISSL's catalog, use data=catalog."
        )
    try:
        return _records_of_coco(document)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{where} is not whole as COCO's annotations: it lacks or misuses {brief(error)}.\n"
            "Images need id and file_name, annotations need image_id and category_id, and categories id and name."
        ) from None


def _without_outlines(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop COCO's polygons as they are parsed, since they would take gigabytes."""
    for name in _BULKY_FIELDS:
        if isinstance(fields.get(name), list):
            del fields[name]
    return fields


def _records_of_coco(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each image's file with the categories of its objects."""
    names = {category["id"]: category["name"] for category in document.get("categories", [])}
    labels = defaultdict(list)
    for annotation in document.get("annotations", []):
        # A caption has no category, and a panoptic annotation has one for each segment.
        for part in annotation.get("segments_info", [annotation]):
            if "category_id" in part:
                labels[annotation["image_id"]].append(names[part["category_id"]])
    return [{"file_name": image["file_name"], "label": labels[image["id"]]} for image in document["images"]]
