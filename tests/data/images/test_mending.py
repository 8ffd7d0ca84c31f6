"""Files that lack nothing of their picture are read, and those that lack something still are not."""

import io
import re

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from sslrun.data.images.decode import EncodedImage
from sslrun.data.source import UnreadableImage
from tests.support.images import texture

KINDS = [
    ("RGB", {}),
    ("L", {}),
    ("CMYK", {}),
    ("RGB", {"progressive": True}),
    ("RGB", {"restart_marker_rows": 1}),
]


def encoded(mode, format, side=48, **options):
    file = io.BytesIO()
    Image.fromarray(texture(side, 64)).convert(mode).save(file, format, **options)
    return file.getvalue()


def pillows(content):
    return np.array(Image.open(io.BytesIO(content)).convert("RGB"))


@pytest.mark.parametrize(("mode", "options"), KINDS)
def test_a_jpeg_without_its_end_marker_is_read(mode, options):
    for side in range(30, 60):
        whole = encoded(mode, "JPEG", side, **options)
        for content in (whole[:-2], whole[:-1], whole[:-2] + bytes(100)):
            assert np.array_equal(EncodedImage(content).pixels(), pillows(whole))


@pytest.mark.parametrize(("mode", "options"), KINDS)
def test_a_jpeg_that_lacks_more_is_unreadable_even_if_it_ends_between_two_scans(mode, options):
    whole = encoded(mode, "JPEG", **options)
    at_markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", whole)]
    for length in [*at_markers, *range(0, len(whole) - 6, 13)]:
        for content in (whole[:length], whole[:length].ljust(len(whole), b"\0")):
            with pytest.raises(UnreadableImage):
                EncodedImage(content).pixels()


@pytest.mark.parametrize("kind", ["iTXt", "zTXt", "iCCP"])
@pytest.mark.parametrize("after_the_pixels", [False, True])
def test_a_png_with_megabytes_of_metadata_is_read_and_turned_upright(kind, after_the_pixels):
    history = "<rdf:li>xmp.did:0123</rdf:li>" * 50_000
    texts = PngImagePlugin.PngInfo()
    if kind == "iTXt":
        texts.add_itxt("XML:com.adobe.xmp", history, zip=True)
    if kind == "zTXt":
        texts.add_text("Comment", history, zip=True)
    exif = Image.Exif()
    exif[0x0112] = 3
    png = encoded("RGB", "PNG", pnginfo=texts, exif=exif, icc_profile=history.encode() if kind == "iCCP" else None)
    if after_the_pixels:
        start = png.index(kind.encode()) - 4
        end = start + 12 + int.from_bytes(png[start : start + 4], "big")
        png = png[:start] + png[end:-12] + png[start:end] + png[-12:]
    with pytest.raises(ValueError, match="too large"):
        pillows(png)
    assert np.array_equal(EncodedImage(png).pixels(), texture(48, 64)[::-1, ::-1])
