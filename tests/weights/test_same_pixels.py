"""An image gives the network the same pixels, whatever its format and by whichever way it comes."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin

from sslrun.commands.pack.shrink import stored_form
from sslrun.data.config import DataConfig, PackConfig
from sslrun.data.images.decode import ImageFile
from sslrun.data.in_memory import cached_if_small
from sslrun.data.sampler import samples_at
from sslrun.data.splits import open_splits
from sslrun.data.views.crops import Cropper
from sslrun.weights import export_code
from sslrun.weights.preprocessing import Preprocessing
from tests.support.commands import Command
from tests.support.images import texture

XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.fixture
def twins():
    """Write large JPEGs of odd sizes, each followed by an upright PNG of its decoded pixels."""
    Path("twins").mkdir()
    for number, (height, width, orientation) in enumerate([(301, 413, 1), (333, 275, 3), (205, 531, 6)]):
        Image.fromarray(texture(height, width)).save(f"twins/{number}a.jpg", exif=exif_with(orientation))
        ImageOps.exif_transpose(Image.open(f"twins/{number}a.jpg")).save(f"twins/{number}b.png")
    return open_splits(DataConfig("folder", str(Path("twins").absolute()))).train


def exported_preprocess(resizing, preprocessing):
    names = {}
    exec(export_code._program(["import torch"], [], preprocessing, resizing, use=""), names)
    return names["preprocess"]


@pytest.mark.parametrize("size", [16, 72])
def test_a_jpeg_and_its_png_twin_have_one_centre_crop(twins, size):
    with tarfile.open("shard.tar", "w") as tar:
        tar.add("twins")
    shards = open_splits(DataConfig("shards", str(Path("shard.tar").absolute()))).train
    cached = cached_if_small(twins, 2**30, smallest_view=size)
    assert cached.in_memory
    samples = samples_at(np.arange(6), seed=0, epoch=0)
    crops = [Cropper(source, size, None, replace=False)(samples).views[0] for source in (twins, shards, cached)]
    for found in crops:
        assert torch.equal(found[0::2], crops[0][1::2]) and torch.equal(found[1::2], crops[0][1::2])


def test_twins_shrink_alike_in_a_pack(twins):
    stored = [stored_form(PackConfig(shorter_side=32), DataConfig(), twins, index).content for index in range(6)]
    assert stored[0::2] == stored[1::2]


def test_embed_equals_the_exported_code(twins):
    network = ["model=convnet", "model.width=4", "data.size=72"]
    Command("export", *network, "out=w.pt").wait()
    Command("embed", "model.weights=w.pt", "data.path=twins", "out=f.npz").wait()
    names = {}
    exec(Path("w.pt.py").read_text(), names)
    images = torch.stack([names["preprocess"](Image.open(path)) for path in sorted(Path("twins").iterdir())])
    features = np.load("f.npz")["features"]
    np.testing.assert_allclose(features, names["model"](images).detach(), atol=1e-5 * np.abs(features).max())


@pytest.mark.parametrize("resizing", [export_code._WITH_TORCH, export_code._WITH_NUMPY], ids=["torch", "numpy"])
@pytest.mark.parametrize("size", [16, 32, 70, 224])
def test_the_exported_code_rounds_each_pixel_as_sslrun_does(resizing, size):
    preprocessing = Preprocessing(size)
    theirs = exported_preprocess(resizing, preprocessing)
    generator = np.random.default_rng(size)
    for shape in [(1, 5), (size, size), (29, 31), (80, 128), (256, 300), (500, 375), (701, 643)]:
        image = Image.fromarray(generator.integers(0, 256, (*shape, 3), np.uint8))
        torch.testing.assert_close(torch.as_tensor(theirs(image)), preprocessing(image), atol=1e-5, rtol=0)


def png_with_text(key, text, late=False):
    info = PngImagePlugin.PngInfo()
    info.add_text(key, text, zip=True)
    file = io.BytesIO()
    Image.fromarray(texture(24, 40)).save(file, "PNG", pnginfo=info)
    png = file.getvalue()
    start, end = png.index(b"zTXt") - 4, png.index(b"IDAT") - 4
    return png[:start] + png[end:-12] + png[start:end] + png[-12:] if late else png


def with_xmp(format):
    file = io.BytesIO()
    options = {"tiffinfo": {700: XMP.encode()}} if format == "TIFF" else {"xmp": XMP.encode()}
    Image.fromarray(texture(24, 40)).save(file, format, **options)
    return file.getvalue()


IMAGEMAGICK = ("Raw profile type exif", f"\nexif\n      32\n{exif_with(6).tobytes().hex()}\n")
TURNED_FILES = {
    "png, ImageMagick's text": lambda: png_with_text(*IMAGEMAGICK),
    "png, that text after the pixels": lambda: png_with_text(*IMAGEMAGICK, late=True),
    "png, XMP": lambda: png_with_text("XML:com.adobe.xmp", XMP),
    "jpeg, XMP": lambda: with_xmp("JPEG"),
    "webp, XMP": lambda: with_xmp("WEBP"),
    "tiff, XMP": lambda: with_xmp("TIFF"),
}


@pytest.mark.parametrize("kind", TURNED_FILES)
def test_an_orientation_outside_exif_turns_a_file_as_it_turns_a_pillow_image(kind):
    Path("a").write_bytes(TURNED_FILES[kind]())
    picture = ImageFile("a")
    assert picture.shape == (40, 24)
    assert np.array_equal(picture.pixels(), ImageOps.exif_transpose(Image.open("a")))
    theirs = exported_preprocess(export_code._WITH_TORCH, Preprocessing(16))
    torch.testing.assert_close(theirs(Image.open("a")), Preprocessing(16)("a"))
