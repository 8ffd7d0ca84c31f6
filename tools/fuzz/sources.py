"""A list or an archive gives a sound index or a UserError, and each of its images gives bytes or UnreadableImage."""

import contextlib
import functools
import io
import json
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from sslrun.data.config import DataConfig
from sslrun.data.index.index import Index
from sslrun.data.locate import Location
from sslrun.data.source import NO_LABEL, UnreadableImage
from sslrun.data.sources.parquet.pages import pages_with_values
from sslrun.data.sources.parquet.snappy_blocks import block_starts
from sslrun.data.sources.vissl_catalog import catalog_entries
from sslrun.errors import UserError
from tools.fuzz.parsers import Parser

_IMAGES = ("a.png", "b.png", "0.jpg", "cat/c.png", "dog/d.png")
_KEYS: tuple[dict[str, Any], ...] = (
    {},
    {},
    {"label_column": "label", "label_separator": " "},
    {"label_column": "2..4"},
    {"split": "train", "val_split": "val"},
    {"encoding": "cp1252", "image_column": "id"},
)
"""A list is read with one of these sets of keys, which its length chooses."""
_TABLES = (
    "a.png\nb.png\ncat/c.png\n",
    "a.png 0\nb.png 17\n0.jpg -1\n",
    'id,label,split\na,"cat, dog",train\nb,dog,val\n0,"[1, 2]",train\n',
    "sep=;\npath;cat;dog;bird\na.png;1;0;1\nb.png;0;1;0\n",
    "# images\nfile\tlabel\r\ncat\\c.png\t3.0\r\ncat/c.png\t4\r\ndog/d.png\tn/a\r\n",
)
_COCO = {
    "images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}],
    "annotations": [{"image_id": 1, "category_id": 3}, {"image_id": 1, "category_id": 9}],
    "categories": [{"id": 3, "name": "cat"}, {"id": 9, "name": "dog"}],
}
_ROWS = [{"file_name": "a.png", "label": ["cat", "dog"], "split": "train"}, {"file_name": "b.png", "label": None}]
_CATALOG = {"mine": {"train": ["cat", "labels.npy"], "val": ["dog", "<unused>"]}}


def _png() -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (4, 4)).save(file, "PNG")
    return file.getvalue()


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def _saved(content: bytes, name: str) -> str:
    """Save the input beside a few images, and return its path."""
    folder = Path(_scratch().name, "sets", name)
    if not folder.exists():
        for image in _IMAGES:
            (folder / image).parent.mkdir(parents=True, exist_ok=True)
            (folder / image).write_bytes(_png())
    (folder / name).write_bytes(content)
    return str(folder / name)


def _check(kind: str, name: str, content: bytes) -> None:
    path = _saved(content, name)
    keys = _KEYS[len(content) % len(_KEYS)] if kind == "filelist" else {}
    config = DataConfig(kind, path, cache_index=False, **keys)
    location = Location(kind, path, "data.path")
    with contextlib.suppress(UserError):
        source = location.open(Index.from_bytes(location.listing(config)), config)
        assert ((source.labels >= NO_LABEL) & (source.labels < len(source.classes))).all()
        for index in source.spread_indices(8):
            assert source.name(index)
            with contextlib.suppress(UnreadableImage):
                source.content(index)


def _check_json(content: bytes) -> None:
    _check("filelist", "list.jsonl", content)
    _check("filelist", "list.json", content)
    with contextlib.suppress(UserError):
        catalog_entries(DataConfig("catalog", _saved(content, "catalog.json"), dataset="mine"))


def _check_parquet(content: bytes) -> None:
    _check("parquet", "train.parquet", content)
    # Most changes break the footer, which pyarrow reads. These reach our own parsers without it.
    with contextlib.suppress(ValueError):
        for page in pages_with_values(io.BytesIO(content), 4, max(0, len(content) - 4)):
            stream = content[page.offset : page.offset + page.stored]
            starts = block_starts(stream)
            assert starts is None or (starts == sorted(starts) and starts[-1] == len(stream))


def _tables() -> Iterator[bytes]:
    for text in _TABLES:
        yield text.encode("utf-16")
        for gaps in range(len(_KEYS)):
            yield text.encode() + b"\n" * gaps


def _jsons() -> Iterator[bytes]:
    for text in (*map(json.dumps, (_COCO, _ROWS, _CATALOG)), "\n".join(map(json.dumps, _ROWS))):
        yield text.encode()


def _members() -> Iterator[dict[str, bytes]]:
    yield {"train/cat/a.png": _png(), "train/dog/é.png": _png(), "val/cat/b.png": _png()}
    yield {"0.jpg": _png(), "0.cls": b"3", "1.jpg": _png(), "1.json": b'{"label": 2}', "1.mask.png": _png()}


def _tars() -> Iterator[bytes]:
    for members in _members():
        for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
            file = io.BytesIO()
            with tarfile.open(fileobj=file, mode="w", format=format) as archive:
                for name, content in members.items():
                    entry = tarfile.TarInfo(name)
                    entry.size = len(content)
                    archive.addfile(entry, io.BytesIO(content))
            yield file.getvalue()


def _zips() -> Iterator[bytes]:
    for members in _members():
        for method, zip64 in ((zipfile.ZIP_STORED, True), (zipfile.ZIP_DEFLATED, False)):
            file = io.BytesIO()
            with zipfile.ZipFile(file, "w", method) as archive:
                for name, content in members.items():
                    with archive.open(name, "w", force_zip64=zip64) as member:
                        member.write(content)
            yield file.getvalue()


def _parquets() -> Iterator[bytes]:
    images = [{"bytes": _png() + bytes([number]), "path": f"{number}.png"} for number in range(3)]
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    for labels in ([0, 1, -1], [[0], [0, 1], []]):
        table = pa.table({"image": images, "label": labels}, metadata=notes)
        for compression, version in (("snappy", "1.0"), ("zstd", "2.0"), ("none", "1.0")):
            file = io.BytesIO()
            pq.write_table(table, file, compression=compression, data_page_version=version, write_statistics=False)
            yield file.getvalue()


TABLE = Parser(_tables, functools.partial(_check, "filelist", "list.csv"))
JSON = Parser(_jsons, _check_json)
TAR = Parser(_tars, functools.partial(_check, "shards", "shard.tar"))
ZIP = Parser(_zips, functools.partial(_check, "zip", "set.zip"))
PARQUET = Parser(_parquets, _check_parquet)
