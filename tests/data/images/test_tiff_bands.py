"""The bands of TIFF and .npy files, against GDAL (through rasterio) and the arrays that they were written from."""

import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from sslrun.data.images import stored
from sslrun.data.images.decode import ImageFile
from sslrun.data.masks.values import read_mask
from sslrun.data.source import UnreadableImage
from tests.support.band_files import assert_reads_as, random_values
from tests.support.tars import shards

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@pytest.fixture(params=["in memory", "on disk"])
def _either_way(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(stored, "LARGE_FILE", 100)


def gdal_file(values, **options):
    height, width, count = values.shape
    return rasterio.open("a.tif", "w", "GTiff", width, height, count, dtype=values.dtype, **options)


def by_gdal(path):
    with rasterio.open(path) as file:
        return file.read().transpose(1, 2, 0)


def test_all_of_eurosat_equals_rasterio(real_images):
    paths = sorted(real_images("eurosat_ms.tar.xz").glob("**/*.tif"))
    assert len(paths) == 200
    for path in paths:
        assert assert_reads_as(path, by_gdal(path)).bands[:3] == (13, np.uint16, False)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("compress", ["none", "lzw", "deflate", "zstd", "packbits", "lerc"])
@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize("blocks", [{"blockysize": 5}, {"tiled": True, "blockxsize": 16, "blockysize": 32}], ids=str)
def test_geotiffs_of_every_layout(compress, interleave, blocks):
    for dtype, count in [("u1", 5), ("i1", 2), ("u2", 13), ("i2", 3), ("i4", 1), ("f4", 4), ("f8", 2)]:
        values = random_values((37, 43, count), dtype)
        predictor = {"predictor": 3 if "f" in dtype else 2} if compress in ("lzw", "zstd") else {}
        order = "big" if count == 3 else "little"
        with gdal_file(
            values, compress=compress, interleave=interleave, endianness=order, **blocks, **predictor
        ) as file:
            file.write(values.transpose(2, 0, 1))
        assert not assert_reads_as("a.tif", values).bands.ordinary


@pytest.mark.parametrize(
    "options", [{"compress": "jpeg", "photometric": "ycbcr"}, {"compress": "lerc"}, {"compress": "webp"}]
)
def test_compressed_colour_geotiffs_are_ordinary(options):
    values = np.linspace(0, 255, 32 * 48 * 3).reshape(32, 48, 3).astype(np.uint8)
    with gdal_file(values, **options) as file:
        file.write(values.transpose(2, 0, 1))
    picture = ImageFile("a.tif")
    assert picture.bands.ordinary and np.array_equal(picture.values(), picture.pixels())
    assert np.abs(picture.pixels().astype(int) - by_gdal("a.tif")).max() <= 2


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("count", [1, 3, 5])
def test_packed_bits(bits, count):
    values = random_values((9, 11, count), "u2") >> (16 - bits)
    with gdal_file(values, nbits=bits) as file:
        file.write(values.transpose(2, 0, 1))
    picture = assert_reads_as("a.tif", values)
    assert picture.bands.white == 2**bits - 1
    assert count == 5 or np.abs(picture.pixels() - values * (255 / (2**bits - 1))).max() < 0.51


@pytest.mark.parametrize("count", [1, 6])
def test_overviews_and_masks_are_no_bands(count):
    values = random_values((64, 48, count), "u1")
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), gdal_file(values) as file:
        file.write(values.transpose(2, 0, 1))
        file.write_mask(values[..., 0] > 9)
        file.build_overviews([2, 4])
    assert len(tifffile.TiffFile("a.tif").pages) == 6
    assert_reads_as("a.tif", values)


def test_alpha_is_no_band_but_an_arrays_fourth_channel_is():
    values = random_values((8, 9, 4), "u2")
    with gdal_file(values, photometric="rgb", alpha="yes") as file:
        file.write(values.transpose(2, 0, 1))
    assert_reads_as("a.tif", values[..., :3])
    tifffile.imwrite("array.tif", values)
    assert_reads_as("array.tif", values)
    infrared = random_values((8, 9, 4), "u1")
    tifffile.imwrite("infrared.tif", infrared, photometric="rgb", extrasamples=["unspecified"])
    assert not assert_reads_as("infrared.tif", infrared).bands.ordinary


@pytest.mark.parametrize(("dtype", "nodata"), [("u2", 0), ("i2", -9999), ("f4", -3.4e38), ("f4", 0.1), ("f4", np.nan)])
def test_tiles_that_a_sparse_file_leaves_out_have_its_nodata_value(dtype, nodata):
    values = random_values((40, 40, 2), dtype)
    with gdal_file(values, nodata=nodata, sparse_ok=True, tiled=True, blockxsize=16, blockysize=16) as file:
        file.write(values[:16, :16].transpose(2, 0, 1), window=((0, 16), (0, 16)))
    picture = assert_reads_as("a.tif", by_gdal("a.tif"))
    np.testing.assert_equal(float(picture.values()[-1, -1, 0]), picture.bands.nodata)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("count", [2, 5, 40])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metadata": None},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"ome": True, "metadata": {"axes": "CYX"}, "compression": "zlib", "tile": (16, 16)},
        {"bigtiff": True, "byteorder": ">"},
    ],
    ids=str,
)
def test_pages_are_bands(count, options):
    values = random_values((count, 30, 30), "u2")
    tifffile.imwrite("a.tif", values, photometric="minisblack", **options)
    assert_reads_as("a.tif", values.transpose(1, 2, 0))


@pytest.mark.parametrize("options", [{}, {"metadata": {"axes": "YXC"}}, {"compression": "zlib"}], ids=str)
@pytest.mark.parametrize("shape", [(24, 40, 13), (300, 16, 2)])
def test_an_array_that_tifffile_saved_with_its_bands_last(shape, options):
    values = random_values(shape, "i2")
    tifffile.imwrite("a.tif", values, **options)
    assert_reads_as("a.tif", values)


def test_a_scanned_documents_pages_leave_it_ordinary():
    pages = random_values((3, 8, 9), "u1")
    Image.fromarray(pages[0]).save("a.tif", save_all=True, append_images=[Image.fromarray(page) for page in pages[1:]])
    picture = assert_reads_as("a.tif", pages.transpose(1, 2, 0))
    assert picture.bands.ordinary and np.array_equal(picture.pixels(), np.dstack([pages[0]] * 3))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_are_those_of_the_upright_image(orientation):
    values = random_values((21, 34, 5), "u1")
    tags = [(274, "H", 1, orientation)]
    upright = []
    for band in range(5):
        tifffile.imwrite("band.tif", values[..., band], extratags=tags)
        with open("band.tif", "rb") as file:
            upright.append(np.array(Image.open(file)))
    tifffile.imwrite("a.tif", values, photometric="minisblack", planarconfig="contig", tile=(16, 16), extratags=tags)
    assert_reads_as("a.tif", np.dstack(upright))


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", "i1", ">i2", "u2", "f2", "f8"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((9, 7), 2),
        ((9, 7, 1), 2),
        ((2, 9, 3), 2),
        ((3, 9, 7), 0),
        ((30, 20, 13), 2),
        ((9, 9, 256), 2),
        ((200, 9, 9), 0),
    ],
)
def test_arrays(shape, axis, dtype, order):
    values = random_values(shape, dtype)
    np.save("a.npy", np.asarray(values, order=order))
    picture = assert_reads_as("a.npy", np.moveaxis(np.atleast_3d(values), axis, 2))
    assert picture.bands.ordinary == (dtype == "u1" and picture.bands.count in (1, 3))


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("a.npy", np.zeros(9), "two or three axes"),
        ("a.npy", np.zeros((2, 5, 9, 9)), "two or three axes"),
        ("a.npy", np.full((9, 9), None), "type object"),
        ("a.npy", np.zeros((9, 9, 257)), "257 bands, and the limit is 256"),
        ("a.tif", np.zeros((257, 9, 9)), "257 bands, and the limit is 256"),
        ("a.tif", np.zeros((9, 9), complex), "type complex128"),
        ("a.tif", np.zeros((5, 2, 9, 9)), "a stack of 5 x 2 x 9 x 9 values"),
        ("a.tif", np.zeros((5, 9, 9, 3), np.uint8), "a stack of 5 x 9 x 9 x 3 values"),
    ],
)
def test_what_is_no_image_is_refused_by_name(name, values, reason):
    (np.save if name == "a.npy" else tifffile.imwrite)(name, values)
    with pytest.raises(UnreadableImage, match=reason):
        ImageFile(name).values()


def test_many_bands_are_neither_rgb_nor_a_mask():
    for count in (2, 3, 13):
        tifffile.imwrite("a.tif", np.zeros((count, 20, 20), np.uint8), photometric="minisblack")
        with pytest.raises(UnreadableImage, match=f"it has {count} bands; save one band"):
            read_mask("a.tif")
    with pytest.raises(UnreadableImage, match="it has 13 bands, where grey or RGB is expected"):
        ImageFile("a.tif").pixels()


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("options", [None, {}, {"compression": "zlib"}, {"tile": (16, 16)}], ids=str)
@pytest.mark.parametrize("share", [0.001, 0.3, 0.85])
def test_a_truncated_file_is_unreadable(options, share):
    values = random_values((6, 32, 32), "u2")
    with open("a", "wb") as file:
        if options is None:
            np.save(file, values)
        else:
            tifffile.imwrite(file, values, photometric="minisblack", **options)
    content = Path("a").read_bytes()
    Path("a").write_bytes(content[: int(share * len(content))])
    with pytest.raises(UnreadableImage):
        ImageFile("a").values()


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("layout", ["tiles", "strip", "npy"])
def test_of_a_whole_scene_only_the_box_is_read(layout):
    shape = (10_000, 10_000, 13)
    patch = random_values((300, 200, 13), "u2")
    name = "a.npy" if layout == "npy" else "a.tif"
    if layout == "tiles":
        with gdal_file(np.broadcast_to(patch[0, 0], shape), tiled=True, sparse_ok=True, compress="lzw") as file:
            file.write(patch.transpose(2, 0, 1), window=((7000, 7300), (9000, 9200)))
    else:
        if layout == "npy":
            scene = np.lib.format.open_memmap(name, "w+", "u2", shape)
        else:
            scene = tifffile.memmap(name, shape=shape, dtype="u2", photometric="minisblack", planarconfig="contig")
        scene[7000:7300, 9000:9200] = patch
        scene.flush()

    def read():
        with pytest.raises(UnreadableImage, match="10000 x 10000 x 13 values is above the limit of 134,217,728"):
            ImageFile(name).values()
        return ImageFile(name).identity() and ImageFile(name).values((7000, 9000, 300, 200))

    values, peak = peak_of(read)
    assert np.array_equal(values, patch) and peak < 2**25


def test_a_large_member_of_a_tar_file_is_not_read_whole():
    values = random_values((1000, 1000, 6), "u2")
    np.save("a.npy", values)
    with tarfile.open("a.tar", "w") as tar:
        tar.add("a.npy")
    source = shards("a.tar").train
    box, peak = peak_of(lambda: source.open(0).values((990, 5, 10, 20)))
    assert np.array_equal(box, values[990:, 5:25]) and peak < 2**20
    assert source.content(0) == Path("a.npy").read_bytes()
