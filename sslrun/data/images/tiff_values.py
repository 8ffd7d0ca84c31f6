"""Reads a box of one page of a TIFF file, from only the strips or tiles that it touches."""

import itertools
import math

import numpy as np
import tifffile

from sslrun.data.images.raster import bands_last, number_type, read_planes, require_within_limit
from sslrun.data.images.stored import Stored
from sslrun.data.source import Region

Page = tifffile.TiffPage | tifffile.TiffFrame

OUR_SOFTWARE = "sslrun"
"""The files that `pack` writes have this in their Software tag."""


def page_values(stored: Stored, page: Page, box: Region) -> np.ndarray:
    """Return all samples of the box as they are stored, [height, width, samples]."""
    layout = layout_of(page)
    planes, _, height, width, samples = layout.shaped
    if layout.is_final and _segments_are_joined(page):
        assert layout.dtype is not None
        dtype = layout.dtype.newbyteorder(page.parent.byteorder)
        return read_planes(stored, page.dataoffsets[0], dtype, (planes, height, width, samples), box)
    return bands_last(_from_segments(stored, page, box))


def declared_nodata(page: tifffile.TiffPage) -> float | None:
    """Return the value that GDAL's tag marks as no data, rounded as the file's values are."""
    try:
        value = float(page.tags.valueof("GDAL_NODATA", "").replace(",", "."))
    except ValueError:
        return None
    if page.dtype is not None and page.dtype.kind == "f" and math.isfinite(value):
        limits = np.finfo(page.dtype)
        return float(page.dtype.type(min(max(value, float(limits.min)), float(limits.max))))
    return value


def used_bits(page: tifffile.TiffPage) -> int:
    """Return the bits of a sample. Only in our own files is MaxSampleValue white: others use it for statistics."""
    if page.software == OUR_SOFTWARE and "MaxSampleValue" in page.tags:
        return int(page.tags["MaxSampleValue"].value).bit_length()
    return page.bitspersample if isinstance(page.bitspersample, int) else 8


def layout_of(page: Page) -> tifffile.TiffPage:
    """Return the page whose tags describe this one. Of a stack's later pages, tifffile reads only the offsets."""
    assert page.keyframe is not None
    return page.keyframe


def _segments_are_joined(page: Page) -> bool:
    """Return whether the strips follow each other. tifffile checks that only for the first page of a stack."""
    ends = [offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=False)]
    return ends[:-1] == list(page.dataoffsets[1:]) and page.dataoffsets[0] > 0


def _from_segments(stored: Stored, page: Page, box: Region) -> np.ndarray:
    layout = layout_of(page)
    planes, _, all_rows, all_columns, samples = layout.shaped
    top, left, height, width = box
    tall = layout.tilelength if layout.is_tiled else layout.rowsperstrip
    wide = layout.tilewidth if layout.is_tiled else all_columns
    if not all(isinstance(side, int) and side > 0 for side in (tall, wide)):
        raise ValueError(f"its header is damaged, and gives strips or tiles of {wide!r:.20} x {tall!r:.20}")
    require_within_limit(tall, wide, samples)
    down = math.ceil(all_rows / tall)
    across = math.ceil(all_columns / wide)
    if min(len(page.dataoffsets), len(page.databytecounts)) < planes * down * across:
        raise ValueError("the TIFF file lacks some of its strips or tiles")
    rows = range(top // tall, math.ceil((top + height) / tall))
    columns = range(left // wide, math.ceil((left + width) / wide))
    values = np.empty((planes, height, width, samples), number_type(layout.dtype))
    for plane, row, column in itertools.product(range(planes), rows, columns):
        in_box_rows, in_segment_rows = _overlap(top, height, row * tall, tall)
        in_box_columns, in_segment_columns = _overlap(left, width, column * wide, wide)
        segment = _decoded(stored, page, (plane * down + row) * across + column)
        if segment is None:  # GDAL leaves out the tiles of a sparse file that hold no data.
            values[plane, in_box_rows, in_box_columns] = declared_nodata(layout) or 0
        else:
            values[plane, in_box_rows, in_box_columns] = segment[0, in_segment_rows, in_segment_columns]
    return values


def _decoded(stored: Stored, page: Page, index: int) -> np.ndarray | None:
    """Return a strip or tile as [1, height, width, samples], or None if the file leaves it out."""
    offset = page.dataoffsets[index]
    count = page.databytecounts[index]
    if not (offset and count):
        return None
    data = stored.read(offset, count)
    if len(data) < count:
        raise ValueError("the file is cut short")
    layout = layout_of(page)
    return layout.decode(data, index, jpegtables=page.jpegtables, jpegheader=layout.jpegheader)[0]


def _overlap(box_start: int, box_length: int, start: int, length: int) -> tuple[slice, slice]:
    """Return the part of one axis that a box and a segment share, as a slice of the box and one of the segment."""
    first = max(box_start, start)
    end = min(box_start + box_length, start + length)
    return slice(first - box_start, end - box_start), slice(first - start, end - start)
