"""An image file gives exactly what its header promises, or raises UnreadableImage."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from pydicom import Dataset, uid

import sslrun.data.images.tiff  # noqa: F401  The product imports it late, when atheris would not see it.
from sslrun.data.images.decode import EncodedImage
from sslrun.data.source import UnreadableImage, cut
from tools.fuzz.parsers import Parser

_MOST_PIXELS = 2**18
"""Larger images are valid, but would slow the fuzzer down."""
_SMALLEST_VIEW = 4
_DEEP = np.random.default_rng(0).integers(0, 4096, (18, 20, 5), np.uint16)
_RGB = (_DEEP[..., :3] >> 4).astype(np.uint8)


def check(content: bytes) -> None:
    with contextlib.suppress(UnreadableImage):
        image = EncodedImage(content)
        assert all(isinstance(side, int) and side > 0 for side in image.shape)
        if math.prod(image.shape) <= _MOST_PIXELS:
            with contextlib.suppress(UnreadableImage):
                _check_pixels(image)
            _check_values(image)


def _check_pixels(image: EncodedImage) -> None:
    for reduction in image.reductions:
        if reduction > 1 and min(image.shape) < _SMALLEST_VIEW * reduction:  # No crop would choose it.
            break
        pixels = image.pixels(reduction)
        assert pixels.dtype == np.uint8
        assert pixels.shape == (*(math.ceil(side / reduction) for side in image.shape), 3)


def _check_values(image: EncodedImage) -> None:
    height, width = image.shape
    values = image.values()
    assert values.shape == (height, width, image.bands.count)
    assert values.dtype == image.bands.dtype
    box = (height // 3, width // 2, (height + 1) // 2, (width + 2) // 3)
    assert np.array_equal(image.values(box), cut(values, box), equal_nan=True)
    if image.bands.takes_window:
        assert image.values(window="file").shape == values.shape


def _written(write: Callable[..., Any], *arguments: Any, **options: Any) -> bytes:
    file = io.BytesIO()
    write(file, *arguments, **options)
    return file.getvalue()


def _other_formats() -> Iterator[bytes]:
    picture = Image.fromarray(_RGB[:6, :9])
    exif = Image.Exif()
    exif[0x0112] = 6
    for format in ("JPEG", "PNG", "WEBP", "AVIF"):
        yield _written(picture.save, format, exif=exif)
    for format in ("JPEG", "PNG", "GIF", "BMP", "PPM", "TGA", "JPEG2000"):
        yield _written(picture.save, format)
        yield _written(picture.convert("L").save, format)
    yield _written(picture.resize((35, 33)).save, "JPEG")
    yield _written(picture.resize((35, 33)).convert("CMYK").save, "JPEG", progressive=True)
    yield _written(picture.save, "PNG", transparency=(1, 2, 3))
    yield _written(picture.convert("F").save, "PPM")
    yield b"P2 # comment\n2 2\n1023\n1 2 3 1000\n"
    yield b"P6\n1 2\n65535\n" + bytes(range(12))
    for values in (_DEEP[:5, :7, 0], _DEEP[:5, :7, :3], _DEEP[:5, :7, :4]):
        yield bytes(imagecodecs.png_encode(values.copy()))
        yield bytes(imagecodecs.jpeg2k_encode(values.copy(), codecformat="jp2"))
        yield bytes(imagecodecs.jpeg2k_encode(values.copy(), codecformat="j2k"))
        yield bytes(imagecodecs.avif_encode(values.copy(), bitspersample=12))
        yield _written(np.save, values)
        yield _written(np.save, values.T.astype(">f4"))


def _tiffs() -> Iterator[bytes]:
    nodata = [(42113, "s", 0, "-1", False)]
    turned = [(274, "H", 1, 6, False)]
    bands = _DEEP[:6, :7]
    planes = bands.transpose(2, 0, 1)
    for compression in (None, "lzw", "zlib", "packbits"):
        grey: dict[str, Any] = {"compression": compression, "photometric": "minisblack"}
        yield _written(tifffile.imwrite, _RGB[:6, :7], compression=compression, extratags=turned)
        yield _written(tifffile.imwrite, bands, planarconfig="contig", rowsperstrip=2, **grey)
        yield _written(tifffile.imwrite, planes, planarconfig="separate", byteorder=">", **grey)
        yield _written(tifffile.imwrite, _DEEP[..., 0].astype("f4"), tile=(16, 16), extratags=nodata, **grey)
    yield _written(tifffile.imwrite, planes, metadata=None, photometric="minisblack", bigtiff=True)
    yield _written(tifffile.imwrite, planes, imagej=True)
    yield _written(tifffile.imwrite, planes, ome=True, photometric="minisblack")
    yield _written(tifffile.imwrite, bands, photometric="minisblack")
    yield _written(tifffile.imwrite, bands[..., :4], photometric="rgb", extrasamples=["unassalpha"], metadata=None)
    yield _written(tifffile.imwrite, bands[..., 0], bitspersample=12, photometric="miniswhite")
    for mode in ("P", "1", "CMYK"):
        yield _written(Image.fromarray(_RGB[:6, :7]).convert(mode).save, "TIFF")


def _dicoms() -> Iterator[bytes]:
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [4, 1, 16])
    table.add_new("LUTData", "OW", _DEEP[0, :4, 0].tobytes())
    palette: dict[str, Any] = {}
    for colour in ("Red", "Green", "Blue"):
        palette[f"{colour}PaletteColorLookupTableDescriptor"] = [4, 0, 16]
        palette[f"{colour}PaletteColorLookupTableData"] = _DEEP[0, :4, 0].tobytes()
    grey = _DEEP[:4, :5, 0].copy()
    rescaled = {"RescaleSlope": 2, "RescaleIntercept": -1024, "WindowCenter": 40, "WindowWidth": 400}
    kinds: list[tuple[np.ndarray, str, dict[str, Any]]] = [
        (grey, "MONOCHROME2", rescaled | {"VOILUTFunction": "SIGMOID", "PixelPaddingValue": 0}),
        (grey.astype(np.int16) - 2048, "MONOCHROME1", rescaled | {"PresentationLUTShape": "INVERSE"}),
        (grey, "MONOCHROME2", {"ModalityLUTSequence": [table], "VOILUTSequence": [table]}),
        (_RGB[:4, :5].copy(), "RGB", {}),
        (_RGB[:4, :5].copy(), "YBR_FULL", {}),
        (_RGB[:4, :5, 0] % 4, "PALETTE COLOR", palette),
    ]
    for values, photometric, elements in kinds:
        dataset = Dataset()
        dataset.SOPClassUID = uid.CTImageStorage
        dataset.SOPInstanceUID = "1.2.3"
        dataset.set_pixel_data(values, photometric, min(12, 8 * values.itemsize), generate_instance_uid=False)
        dataset.update(elements)
        yield _written(dataset.save_as, enforce_file_format=True)
        dataset.compress(uid.RLELossless, generate_instance_uid=False)
        yield _written(dataset.save_as, enforce_file_format=True)


HEADERS = Parser(_other_formats, check)
TIFF = Parser(_tiffs, check)
DICOM = Parser(_dicoms, check)
