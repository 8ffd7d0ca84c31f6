"""Indexes a split of Parquet files: reads each image once, and notes where it lies."""

import contextlib
import os
import posixpath
import shlex
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from sslrun.data.index import paths
from sslrun.data.index.index import Index, Names
from sslrun.data.index.place import Place
from sslrun.data.index.repeats import each_image_once, first_rows
from sslrun.data.sources.archive_files import (
    files_by_split,
    is_optional,
    keys_for_splits,
    no_images,
    usual_name,
    usual_splits,
)
from sslrun.data.sources.parquet.cell_labels import CellLabels
from sslrun.data.sources.parquet.columns import Columns, choose_columns
from sslrun.data.sources.parquet.library import pyarrow
from sslrun.data.sources.parquet.spans import MEMBER, ColumnChunk
from sslrun.data.sources.shards import shards_root
from sslrun.errors import UserError, brief, not_an_option
from sslrun.runtime.progress_bar import progress_bar

_BATCH_BYTES = 2**23
_MOST_BATCH_ROWS = 1024
_COSTLY_WASTE = 2**21
"""Unpacking so many bytes beside an image takes longer than decoding a photograph."""


def index_parquet(place: Place, files: list[str], watched: list[str]) -> Index:
    """Return the index, which is empty if the wanted split is optional and absent."""
    root = shards_root(place.path)
    shards = _files_of_split(root, files, place)
    if not shards:
        return no_images()
    watched += [os.path.join(root, shard) for shard in shards]
    index = _Indexer(place, shards, embedded=True).index()
    if not len(index.labels):  # `Dataset.to_parquet` may write only the paths of local files.
        index = _Indexer(place, shards, embedded=False).index()
    if not len(index.labels):
        raise UserError(f"{place.key}: the Parquet files, such as {shards[0]!r}, hold no images.")
    return index


def _files_of_split(root: str, names: list[str], place: Place) -> list[str]:
    """Return the files that hold the wanted split, which are none if it is optional and absent."""
    groups = files_by_split(names)
    splits = [split for split in groups if split is not None]
    if place.config.split is not None:
        in_its_folder = [name for name in names if f"/{place.config.split}/" in f"/{name.removesuffix('.parquet')}/"]
        chosen = groups.get(usual_name(place.config.split)) or in_its_folder
        if not chosen:
            raise not_an_option(place.key_for("split"), place.config.split, splits or ["null"])
    elif len(groups) == 1:
        chosen = [] if is_optional(place) else names
    else:
        chosen = next((groups[split] for split in usual_splits(place) if split in groups), [])
        if not chosen and not is_optional(place):
            choices = keys_for_splits(place, splits)
            raise UserError(f"{place.key}: {root!r} has no split `{usual_splits(place)[0]}`.\nAdd {choices}.")
    _require_one_subset(root, chosen, place.key)
    return chosen


def _require_one_subset(root: str, names: list[str], key: str) -> None:
    """A repository on the hub may have several subsets, such as the same images at two sizes, each with its splits."""
    subsets = sorted(set(map(_subset_of, names)))
    if len(subsets) > 1:
        choices = "".join(f"\n  {key}={shlex.quote(os.path.join(root, subset))}" for subset in subsets[:10])
        raise UserError(f"{key}: {root!r} holds {len(subsets)} subsets, each with splits. Choose one:{choices}")


def _subset_of(name: str) -> str:
    """Return the folder that holds a file's splits, or the empty text if the file is of no split."""
    parts = name.split("/")
    depth = next((depth for depth, part in enumerate(parts) if paths.split_of(part)), 0)
    return "/".join(parts[:depth])


class _Indexer:
    def __init__(self, place: Place, shards: list[str], embedded: bool) -> None:
        """Images are the rows with bytes if they are `embedded`, and otherwise the rows with a path."""
        self._place = place
        self._root = shards_root(place.path)
        self._shards = shards
        self._key = place.key
        self._embedded = embedded
        self._labels = CellLabels(place.config.label_separator)
        self._members = [np.empty(0, MEMBER)]
        self._empty_rows = 0
        self._splits_of_rows: set[str | None] = set()

    def index(self) -> Index:
        rows = Names.of(self._images())
        members = np.concatenate(self._members)
        first = first_rows(Names.of(self._identities(rows, members)) if self._embedded else rows)
        names, repeats = each_image_once(rows, first, self._labels.labels, self._place)
        index = Index.of(names, self._labels.labelling())
        index.container = "parquet"
        if self._embedded:
            index.shards = self._shards
            index.members = members
            if len(index.labels) < len(members):
                index.members = members[first == np.arange(len(first))]
        index.warnings = [*repeats, *self._warnings(index), *self._labels.doubts(index.classes, self._key)]
        return index

    def _identities(self, rows: Names, members: np.ndarray) -> Iterator[str]:
        """Yield a text for each row, which two rows share if they hold the same bytes under the same file name."""
        for name, member in zip(rows, members, strict=True):
            shard, size, checksum, *_ = member.item()
            _, _, file_name = name[len(self._shards[shard]) + 1 :].partition("/")
            yield f"{size} {checksum} {file_name}" if file_name else name

    def _images(self) -> Iterator[str]:
        """Yield each image's name, and note its label and its place."""
        rows = 0
        for shard in self._shards:  # A file that is cut short is refused before the others have been read.
            with self._opened(shard) as (_, file, _):
                rows += file.metadata.num_rows
        with progress_bar(desc="indexing", total=rows) as bar:
            for number, shard in enumerate(self._shards):
                with self._opened(shard) as (raw, file, columns):
                    yield from self._images_of_file(number, raw, file, columns, bar.update)

    @contextlib.contextmanager
    def _opened(self, shard: str) -> Iterator[tuple[BinaryIO, Any, Columns]]:
        """Give a file's bytes, its reader and its columns, and refuse the file by name for any fault in the block."""
        path = os.path.join(self._root, shard)
        where = f"{self._key}: {path!r}"
        arrow = pyarrow()
        with open(path, "rb") as raw, open(path, "rb") as for_arrow:
            if raw.read(32).startswith(b"version https://git-lfs"):
                raise UserError(f"{where} is only Git LFS's pointer to the file.\nRun `git lfs pull` in its folder.")
            try:
                # With a buffer, pyarrow reads page by page, however large a row group is.
                file = arrow.parquet.ParquetFile(
                    for_arrow, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
                )
                yield raw, file, choose_columns(file, self._place, where)
            except (arrow.ArrowException, OSError, ValueError) as error:
                if getattr(error, "errno", None):  # The file system has failed, and not the file.
                    raise
                raise UserError(
                    f"{where} cannot be read as Parquet: {brief(error).rstrip('.')}.\n"
                    "Copy it again, write it anew with pyarrow's defaults, or leave it out."
                ) from None

    def _images_of_file(
        self, number: int, raw: BinaryIO, file: Any, columns: Columns, advance: Callable[[int], object]
    ) -> Iterator[str]:
        first_row = 0
        for group in range(file.num_row_groups):
            metadata = file.metadata.row_group(group)
            if not metadata.num_rows:
                continue
            labels = _cells(file, group, columns.label) or [None] * metadata.num_rows
            self._labels.expect(columns.classes, labels)
            if "split" in file.schema_arrow.names:
                self._splits_of_rows.update(map(paths.split_of, set(map(str, _cells(file, group, "split")))))
            chunk = ColumnChunk(raw, metadata.column(columns.leaf))
            members = np.empty(metadata.num_rows, MEMBER)
            count = 0
            images = _image_cells(file, group, columns.image, chunk.bytes_a_row)
            for row, ((content, path), label) in enumerate(zip(images, labels, strict=True), start=first_row):
                advance(1)
                if not (content if self._embedded else path):
                    self._empty_rows += 1
                    continue
                self._labels.add(label)
                if self._embedded:
                    members[count] = chunk.member(number, content)
                    count += 1
                    # Paths may be missing, or the same in many rows.
                    path = f"{self._shards[number]}/{row}/{posixpath.basename(path)}".removesuffix("/")
                yield paths.for_the_system(path.replace("\0", ""))
            self._members.append(members[:count])
            first_row += metadata.num_rows

    def _warnings(self, index: Index) -> Iterator[str]:
        if self._empty_rows:
            yield f"{self._key}: passed over {self._empty_rows:,} rows that hold no image."
        if len(self._splits_of_rows - {None}) > 1:
            yield f"{self._key}: the column `split` names several splits, and all are used. Give each its own file."
        if self._embedded and len(index.members):
            waste = index.members["unpacked"].mean() - index.members["size"].mean()
            if waste > _COSTLY_WASTE:
                yield (
                    f"{self._key}: with these files' compression, reading one image unpacks {waste / 2**20:,.0f} MiB "
                    "of others. `sslrun pack` makes a copy that trains faster."
                )


def _cells(file: Any, group: int, column: str | None) -> list[Any]:
    if column is None:
        return []
    return file.read_row_group(group, [column], use_threads=False).column(0).to_pylist()


def _image_cells(file: Any, group: int, column: str, bytes_a_row: int) -> Iterator[tuple[bytes, str]]:
    """Yield each row's bytes and path. Either may be empty."""
    rows = max(1, min(_MOST_BATCH_ROWS, _BATCH_BYTES // bytes_a_row))
    for batch in file.iter_batches(rows, [group], [column], use_threads=False):
        for cell in batch.column(0).to_pylist():
            if isinstance(cell, dict):
                yield cell["bytes"] or b"", str(cell.get("path") or "")
            else:
                yield cell or b"", ""
