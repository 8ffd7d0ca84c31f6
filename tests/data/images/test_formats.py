"""Decoding against libraries that share no code with it: pypng, and the arrays that a file was written from."""

import struct
import tracemalloc
from pathlib import Path

import numpy as np
import png
import pytest
import tifffile
from PIL import Image

from sslrun.data.config import DataConfig
from sslrun.data.images.decode import ImageFile
from sslrun.data.sampler import samples_at
from sslrun.data.source import UnreadableImage
from sslrun.data.splits import open_splits
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.crops import Cropper
from tests.support.images import texture, write_image

PIXELS = texture(24, 40)
ALPHA = texture(24, 40, seed=1)[..., :1]


def on_white(colors, alpha):
    """From values in [0, 1]."""
    return np.broadcast_to(255 * (colors * alpha + 1 - alpha), (*colors.shape[:2], 3))


def by_pypng(path):
    """The stored values: `asRGBA` would also apply sBIT."""
    width, height, rows, info = png.Reader(bytes=path.read_bytes()).read()
    stored = np.array([list(row) for row in rows]).reshape(height, width, -1)
    if "palette" in info and not info["greyscale"] and info["planes"] == 1:
        values = np.array([(*entry, 255)[:4] for entry in info["palette"]])[stored[..., 0]] / 255
        return on_white(values[..., :3], values[..., 3:]), False
    values = stored / (2 ** info["bitdepth"] - 1)
    if info["alpha"]:
        return on_white(values[..., :-1], values[..., -1:]), info["bitdepth"] == 16
    opaque = (stored != info.get("transparent", -1)).any(axis=-1, keepdims=True)
    return on_white(values, opaque), info["bitdepth"] == 16


def assert_png_agrees(path):
    expected, deep = by_pypng(path)
    # Pillow takes the high byte of 16-bit colour and alpha, each of which is up to one level from the exact value.
    assert np.abs(ImageFile(str(path)).pixels() - expected).max() <= (2 if deep else 0.501), path.name


def test_the_png_suite_equals_pypng(real_images):
    paths = sorted(real_images("formats.tar").glob("*/png/*.png"))
    assert len(paths) == 161
    for path in paths:
        assert_png_agrees(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_real_orientations_equal_torchvisions(real_images):
    from torchvision.io import decode_image

    paths = sorted(real_images("formats.tar").glob("*/exif/*.jpg"))
    assert len(paths) == 8
    for path in paths:
        theirs = decode_image(str(path), "RGB", apply_exif_orientation=True).permute(1, 2, 0).numpy()
        assert np.array_equal(ImageFile(str(path)).pixels(), theirs), path.name


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize(("planes", "bits"), [(1, 1), (1, 2), (1, 4), *((p, b) for p in (1, 2, 3, 4) for b in (8, 16))])
def test_pngs_of_every_depth_with_transparency(planes, bits, interlace):
    stored = np.random.default_rng(bits).integers(0, 2**bits, (9, 11, planes))
    stored[0, 1] = stored[0, 0] ^ 1  # Almost the transparent colour.
    key = {"transparent": tuple(stored[0, 0].tolist())} if planes % 2 else {}
    writer = png.Writer(11, 9, greyscale=planes < 3, alpha=not planes % 2, bitdepth=bits, interlace=interlace, **key)
    with open("a.png", "wb") as file:
        writer.write(file, stored.reshape(9, -1).tolist())
    assert_png_agrees(Path("a.png"))


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f2", 1), ("f4", 1), ("f8", 1)])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(
    "options",
    [{}, {"planarconfig": "separate"}, {"byteorder": ">", "compression": "zlib"}, {"tile": (16, 16)}],
    ids=str,
)
def test_tiffs_give_the_values_that_were_written(dtype, white, channels, options):
    values = np.dstack([PIXELS, ALPHA])[..., :channels] / 255
    stored = (np.rint(values * white) if white > 1 else values).astype(dtype)
    stored = stored[..., 0] if channels == 1 else stored.transpose(2, 0, 1) if "planarconfig" in options else stored
    options = {key: value for key, value in options.items() if channels > 1 or key != "planarconfig"}
    tifffile.imwrite("a.tif", stored, photometric="rgb" if channels > 1 else "minisblack", **options)
    expected = on_white(values[..., :3], values[..., 3:] if channels == 4 else 1)
    assert np.abs(ImageFile("a.tif").pixels() - expected).max() < 0.7


@pytest.mark.parametrize(("dtype", "white"), [("u2", 65535), ("f4", 1)])
def test_deep_tiffs_with_lzw(dtype, white):
    Image.fromarray((PIXELS[..., 0] * (white / 255)).astype(dtype)).save("a.tif", compression="tiff_lzw")
    assert np.array_equal(ImageFile("a.tif").pixels(), PIXELS[..., [0, 0, 0]])


def test_16_bit_colour_with_lzw_as_photo_editors_save_it():
    """No library here writes it, so a grey file of three times the width is declared to be colour."""
    Image.fromarray(PIXELS.reshape(24, 120).astype("u2") * 257).save("a.tif", compression="tiff_lzw", tiffinfo={277: 1})
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        for tag, value in ((256, 40), (258, (16, 16, 16)), (262, 2), (277, 3)):
            tiff.pages.first.tags[tag].overwrite(value)
    assert np.array_equal(ImageFile("a.tif").pixels(), PIXELS)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_tiffs_that_are_inverted_turned_or_in_bands(dtype):
    deep = PIXELS.astype(dtype) * (np.iinfo(dtype).max // 255)
    tifffile.imwrite("inverted.tif", ~deep[..., 0], photometric="miniswhite")
    assert np.array_equal(ImageFile("inverted.tif").pixels(), PIXELS[..., [0, 0, 0]])
    tifffile.imwrite("turned.tif", np.rot90(deep), extratags=[(274, "H", 1, 6)])
    assert ImageFile("turned.tif").shape == (24, 40) and np.array_equal(ImageFile("turned.tif").pixels(), PIXELS)
    # Red, green, blue and infrared, as GDAL writes them.
    for photometric, extra in (("minisblack", [0, 0, 0]), ("rgb", [0])):
        bands = np.dstack([deep, deep[..., :1] // 2])
        tifffile.imwrite("bands.tif", bands, photometric=photometric, planarconfig="contig", extrasamples=extra)
        assert np.array_equal(ImageFile("bands.tif").pixels(), PIXELS)


@pytest.mark.parametrize("name", ["a.gif", "a.tif", "a.webp"])
def test_of_several_frames_the_first_counts(name):
    frames = [Image.new("RGB", (8, 6), color) for color in ("red", "blue")]
    frames[0].save(name, save_all=True, append_images=frames[1:], lossless=True)
    assert (ImageFile(name).pixels() == (255, 0, 0)).all()


def test_a_cmyk_jpeg_keeps_its_colours_at_any_reduction():
    Image.new("CMYK", (64, 50), (0, 255, 255, 0)).save("a.jpg", quality=100)
    for reduction in (1, 8):
        pixels = ImageFile("a.jpg").pixels(reduction)
        assert pixels.shape == (-(-50 // reduction), 64 // reduction, 3) and np.abs(pixels - [255, 0, 0]).max() <= 2


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("fraction", [0.001, 0.05, 0.8])
def test_a_truncated_tiff_is_unreadable(dtype, fraction):
    tifffile.imwrite("a.tif", texture(80, 80).astype(dtype))
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[: int(fraction * Path("a.tif").stat().st_size)])
    with pytest.raises(UnreadableImage):
        ImageFile("a.tif").pixels()


@pytest.mark.parametrize("name", ["a.tif", "a.bmp"])
def test_a_huge_file_is_refused_without_reading_it(name):
    if name == "a.tif":
        tifffile.imwrite(name, shape=(20_000, 20_000), dtype="u1")
    else:
        write_image(Path(name), 77, 99)
        sides = (struct.pack("<ii", *sides) for sides in ((99, 77), (20_000, 20_000)))
        with open(name, "r+b") as file:
            file.write(Path(name).read_bytes().replace(*sides, 1))
            file.truncate(20_000**2)
    tracemalloc.start()
    with pytest.raises(UnreadableImage, match="20000 x 20000 pixels is above the limit"):
        ImageFile(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_tiny_and_oblong_images_give_views_of_their_colour():
    Path("data").mkdir()
    for number, size in enumerate([(1, 1), (1, 3000), (3000, 1), (2, 3), (4000, 17)] * 2):
        Image.new("RGB", size, (200, 90, 30)).save(f"data/{number}.{'png' if number < 5 else 'jpg'}")
    source = open_splits(DataConfig("folder", "data")).train
    for views in (None, ViewsConfig(local_count=2, local_size=4)):
        crops = Cropper(source, 8, views, replace=False)(samples_at(np.arange(10), 0, 0))
        assert not crops.skipped and all(np.abs(view.numpy() - [200, 90, 30]).max() <= 3 for view in crops.views)
