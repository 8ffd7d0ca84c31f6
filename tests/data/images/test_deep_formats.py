"""PNG, PPM, JPEG 2000, AVIF and HEIC at their full depth, against other libraries and what was written."""

import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import png
import pytest
import rasterio
from PIL import Image, ImageOps

from sslrun.data.images.decode import ImageFile
from sslrun.data.source import UnreadableImage
from tests.support.band_files import assert_reads_as, random_values
from tests.support.images import texture

PIXELS = texture(24, 40)


def test_the_deep_files_of_the_png_suite_equal_pypng(real_images, caplog, capfd):
    deep = 0
    for path in sorted(real_images("formats.tar").glob("*/png/*.png")):
        width, height, rows, info = png.Reader(bytes=path.read_bytes()).read()
        picture = ImageFile(str(path))
        assert picture.bands.ordinary == (info["bitdepth"] <= 8) and picture.bands.count == (
            1 if info["greyscale"] else 3
        )
        if info["bitdepth"] == 16:
            deep += 1
            stored = np.array(list(rows), np.uint16).reshape(height, width, -1)
            assert_reads_as(path, stored[..., : picture.bands.count])
        else:
            assert (picture.values() == picture.pixels()).all()
    assert deep == 33 and not caplog.text and not capfd.readouterr().err


@pytest.mark.parametrize("planes", [1, 2, 3, 4])
def test_pngs_of_16_bits(planes):
    values = random_values((9, 11, planes), "u2")
    with open("a.png", "wb") as file:
        png.Writer(11, 9, greyscale=planes < 3, alpha=not planes % 2, bitdepth=16).write(file, values.reshape(9, -1))
    assert_reads_as("a.png", values[..., : 1 if planes < 3 else 3])


@pytest.mark.parametrize("kind", [2, 3, 5, 6])
def test_ppms_of_12_bits(kind):
    values = random_values((9, 11, 3 if kind % 3 == 0 else 1), "u2") >> 4
    body = values.astype(">u2").tobytes() if kind > 3 else " ".join(map(str, values.flat)).encode()
    Path("a.ppm").write_bytes(b"P%d\n# 1 2 3\n11 9\n4095\n" % kind + body)
    assert assert_reads_as("a.ppm", values).bands.white == 4095


def test_a_float_map():
    values = random_values((9, 11, 1), "f4")
    Image.fromarray(values[..., 0]).save("a.pfm")
    assert_reads_as("a.pfm", values)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("name", ["a.jp2", "a.j2k"])
@pytest.mark.parametrize(("dtype", "count"), [("u2", 1), ("i2", 1), ("u2", 3), ("u2", 4), ("u2", 13), ("u1", 5)])
def test_jpeg_2000_as_gdal_writes_it(name, dtype, count):
    values = random_values((40, 50, count), dtype)
    with rasterio.open(
        name, "w", "JP2OpenJPEG", 50, 40, count, dtype=values.dtype, reversible=True, quality=100
    ) as file:
        file.write(values.transpose(2, 0, 1))
    picture = assert_reads_as(name, values)
    assert not picture.bands.ordinary
    if dtype == "u2" and count <= 3:
        assert np.abs(picture.pixels() - values / 257).max() <= 1.5


@pytest.mark.parametrize("name", ["a.jp2", "a.j2k", "a.avif", "a.tga"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_ordinary_pictures_equal_pillows(name, mode):
    Image.fromarray(PIXELS).convert(mode).save(name)
    picture = ImageFile(name)
    assert picture.bands.ordinary and np.array_equal(picture.pixels(), Image.open(name).convert("RGB"))


def test_an_avif_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save("a.avif", exif=exif)
    assert ImageFile("a.avif").shape == (40, 24)
    assert np.array_equal(ImageFile("a.avif").pixels(), ImageOps.exif_transpose(Image.open("a.avif")))


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize("planes", [1, 3, 4])
def test_deep_avifs(bits, planes):
    values = random_values((16, 24, planes), "u2") >> (16 - bits)
    Path("a.avif").write_bytes(imagecodecs.avif_encode(values.squeeze(), 100, bitspersample=bits, speed=10))
    picture = assert_reads_as("a.avif", values[..., :3])
    assert picture.bands.white == 2**bits - 1
    assert planes == 4 or np.abs(picture.pixels() - values * (255 / picture.bands.white)).max() <= 1


def test_heic_of_8_and_10_bits_is_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    lossless = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}
    pillow_heif.encode("RGB", (40, 24), PIXELS.tobytes(), "a.heic", exif=exif.tobytes(), **lossless)
    assert assert_reads_as("a.heic", np.rot90(PIXELS, -1)).bands.ordinary
    deep = random_values((24, 40, 3), "u2") >> 6
    pillow_heif.encode("RGB;16", (40, 24), (deep << 6).tobytes(), "deep.heic", **lossless)
    assert np.abs(assert_reads_as("deep.heic", deep).pixels() - deep / 4).max() <= 1


def test_heic_names_its_extra(monkeypatch):
    pillow_heif.encode("RGB", (40, 24), PIXELS.tobytes(), "a.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImage, match=r"sslrun\[heic\].*pillow-heif"):
        ImageFile("a.heic")


@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.png_encode,
        imagecodecs.jpeg2k_encode,
        lambda values: imagecodecs.avif_encode(values, bitspersample=12),
    ],
)
@pytest.mark.parametrize("share", [0.01, 0.1, 0.8])
def test_a_truncated_file_is_unreadable(encode, share):
    content = encode(random_values((32, 32, 3), "u2") >> 4)
    Path("a").write_bytes(content[: int(share * len(content))])
    with pytest.raises(UnreadableImage):
        ImageFile("a").values()
