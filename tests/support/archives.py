"""Writes zip archives with zipfile, and Parquet files with pyarrow in the form that the library `datasets` has."""

import io
import json
import os
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from sslrun.data.config import DataConfig
from sslrun.data.splits import open_splits
from tests.support.images import texture

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def png(seed):
    file = io.BytesIO()
    Image.fromarray(texture(12, 14, seed)).save(file, "PNG")
    return file.getvalue()


def files_in(folder):
    """Each file's bytes, by its relative path and in the order of those."""
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def write_zip(path, files, compression=zipfile.ZIP_DEFLATED):
    """`files` maps names to bytes. Names alone get a different image each."""
    if not isinstance(files, dict):
        files = {name: png(list(f"{path}{name}".encode())) for name in files}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def class_label(*names):
    return {"names": list(names), "_type": "ClassLabel"}


def write_parquet(path, images, columns=None, features=None, **options):
    """`images` are bytes, None, or whole cells."""
    cells = [{"bytes": image, "path": None} if isinstance(image, bytes) else image for image in images]
    table = pa.table({"image": pa.array(cells, IMAGE), **(columns or {})})
    notes = {"info": {"features": {"image": {"_type": "Image"}, **(features or {})}}}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(notes)}), path, **options)


def folder_as_parquet(folder, path, **options):
    files = files_in(folder)
    classes = sorted({name.partition("/")[0] for name in files})
    labels = [classes.index(name.partition("/")[0]) for name in files]
    write_parquet(path, files.values(), {"label": labels}, {"label": class_label(*classes)}, **options)


def opened(kind, path, val_path=None, **keys):
    return open_splits(DataConfig(kind, os.path.abspath(path), val_path and os.path.abspath(val_path), size=16, **keys))
