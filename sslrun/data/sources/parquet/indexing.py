"""Indexes a split of Parquet files: reads each image once, and notes where it lies."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from sslrun.data.index import paths
from sslrun.data.index.index import Index, Names
from sslrun.data.index.place import Place
from sslrun.data.index.repeats import each_image_once, first_rows
from sslrun.data.sources.archive_files import (
    files_by_split,
    no_images,
)
from sslrun.data.sources.parquet.cell_labels import CellLabels
from sslrun.data.sources.parquet.columns import Columns, choose_columns
from sslrun.data.sources.parquet.library import pyarrow
from sslrun.data.sources.parquet.spans import MEMBER, ColumnChunk
from sslrun.data.sources.parquet.split_choice import RowsOfSplit, files_of_split, split_column
from sslrun.data.sources.shards import shards_root
from sslrun.errors import UserError, brief
from sslrun.runtime.progress_bar import progress_bar

_BATCH_BYTES = 2**23
_MOST_BATCH_ROWS = 1024
_COSTLY_WASTE = 2**21
"""Unpacking so many bytes beside an image takes longer than decoding a photograph."""


def index_parquet(place: Place, files: list[str], watched: list[str]) -> Index:
    """Return the index, which is empty if the wanted split is optional and absent."""
    root = shards_root(place.path)
    by_rows = place.config.split is not None and len(files_by_split(files)) == 1 and _has_split_column(place, files[0])
    shards = files if by_rows else files_of_split(root, files, place)
    if not shards:
        return no_images()
    watched += [os.path.join(root, shard) for shard in shards]
    index = _Indexer(place, shards, by_rows, embedded=True).index()
    if not len(index.labels):  # `Dataset.to_parquet` may write only the paths of local files.
        index = _Indexer(place, shards, by_rows, embedded=False).index()
    if not len(index.labels):
        raise UserError(f"{place.key}: the Parquet files, such as {shards[0]!r}, hold no images.")
    return index


class _Indexer:
    def __init__(self, place: Place, shards: list[str], by_rows: bool, embedded: bool) -> None:
        """Images are the rows with bytes if they are `embedded`, and otherwise the rows with a path."""
        self._place = place
        self._shards = shards
        self._key = place.key
        self._embedded = embedded
        self._labels = CellLabels(place.config.label_separator)
        self._members = [np.empty(0, MEMBER)]
        self._empty_rows = 0
        self._split = RowsOfSplit(place, chooses=by_rows)

    def index(self) -> Index:
        rows = Names.of(self._images())
        self._split.require_found()
        members = np.concatenate(self._members)
        first = first_rows(Names.of(self._identities(rows, members)) if self._embedded else rows)
        names, repeats = each_image_once(rows, first, self._labels.labels(), self._place)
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
            with _opened(self._place, shard) as (_, file, _):
                rows += file.metadata.num_rows
        with progress_bar(desc="indexing", total=rows) as bar:
            for number, shard in enumerate(self._shards):
                with _opened(self._place, shard) as (raw, file, columns):
                    yield from self._images_of_file(number, raw, file, columns, bar.update)

    def _images_of_file(
        self, number: int, raw: BinaryIO, file: Any, columns: Columns, advance: Callable[[int], object]
    ) -> Iterator[str]:
        first_row = 0
        for group in range(file.num_row_groups):
            metadata = file.metadata.row_group(group)
            if not metadata.num_rows:
                continue
            labels = _cells(file, group, columns.label)
            self._labels.expect(columns.classes)
            splits = _cells(file, group, self._split.column)
            chunk = ColumnChunk(raw, _column_metadata(file, group, columns))
            members = np.empty(metadata.num_rows, MEMBER)
            count = 0
            images = _image_cells(file, group, columns.image, chunk.bytes_a_row)
            for row, ((content, path), label, split) in enumerate(zip(images, labels, splits, strict=True), first_row):
                advance(1)
                if not self._split.admits(split):
                    continue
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
        yield from self._split.warnings()
        if self._embedded and len(index.members):
            waste = index.members["unpacked"].mean() - index.members["size"].mean()
            if waste > _COSTLY_WASTE:
                yield (
                    f"{self._key}: with these files' compression, reading one image unpacks {waste / 2**20:,.0f} MiB "
                    "of others. `sslrun pack` makes a copy that trains faster."
                )


@contextlib.contextmanager
def _opened(place: Place, shard: str) -> Iterator[tuple[BinaryIO, Any, Columns]]:
    """Give a file's bytes, its reader and its columns, and refuse the file by name for any fault in the block."""
    path = os.path.join(shards_root(place.path), shard)
    where = f"{place.key}: {path!r}"
    arrow = pyarrow()
    with open(path, "rb") as raw, open(path, "rb") as for_arrow:
        if raw.read(32).startswith(b"version https://git-lfs"):
            raise UserError(f"{where} is only Git LFS's pointer to the file.\nRun `git lfs pull` in its folder.")
        try:
            # With a buffer, pyarrow reads page by page, however large a row group is.
            file = arrow.parquet.ParquetFile(
                for_arrow, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            yield raw, file, choose_columns(file, place, where)
        except (arrow.ArrowException, OSError, ValueError) as error:
            if getattr(error, "errno", None):  # The file system has failed, and not the file.
                raise
            raise UserError(
                f"{where} cannot be read as Parquet: {brief(error).rstrip('.')}.\n"
                "Copy it again, write it anew with pyarrow's defaults, or leave it out."
            ) from None


def _has_split_column(place: Place, shard: str) -> bool:
    with _opened(place, shard) as (_, file, _):
        return split_column(place) in file.schema_arrow.names


def _column_metadata(file: Any, group: int, columns: Columns) -> Any:
    # If this metadata is damaged, asking for it aborts the process, while reading a row raises an error.
    next(file.iter_batches(1, [group], [columns.image], use_threads=False), None)
    return file.metadata.row_group(group).column(columns.leaf)


def _cells(file: Any, group: int, column: str | None) -> list[Any]:
    """Return a column's cells in a row group. Those of a column that the file lacks are empty."""
    if column not in file.schema_arrow.names:
        return [None] * file.metadata.row_group(group).num_rows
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
