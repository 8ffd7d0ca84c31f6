"""DICOM images against pydicom's own processing, and what must never leave them."""

import logging
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import pixels, uid

from sslrun.data.images.decode import ImageFile
from sslrun.data.source import UnreadableImage
from tests.support.band_files import PATIENT, assert_reads_as, dicom, random_values, save_dicom
from tests.support.commands import TINY, Command, with_sslrun

STORED = random_values((12, 14), "u2") >> 4


def item(**elements):
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return [dataset]


def table(first, entries, bits):
    (dataset,) = item(LUTDescriptor=[len(entries), first, bits])
    dataset.add_new("LUTData", "US", entries.tolist())
    return [dataset]


def by_pydicom(dataset):
    """The middle frame of all that pydicom decodes, after its palette or its modality LUT."""
    frames = int(dataset.get("NumberOfFrames") or 1)
    values = dataset.pixel_array[frames // 2] if frames > 1 else dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(values, dataset)
        # pydicom forgets the byte order of a plain table. A test below has one picture in both orders.
        swapped = "RedPaletteColorLookupTableData" in dataset and not dataset.original_encoding[1]
        return colours.byteswap() if swapped else colours
    shared = dataset.get("SharedFunctionalGroupsSequence", [{}])[0]
    values = pixels.apply_modality_lut(values, shared.get("PixelValueTransformationSequence", [dataset])[0])
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        values = 2**dataset.BitsStored - 1 - values
    return np.atleast_3d(values)


def windowed_by_pydicom(dataset):
    """pydicom spreads a window over the range that the stored bits can have."""
    bits = dataset.BitsStored
    extremes = np.array([0, 2**bits - 1]) - dataset.PixelRepresentation * 2 ** (bits - 1)
    low, high = pixels.apply_modality_lut(extremes, dataset)
    shown = pixels.apply_windowing(pixels.apply_modality_lut(dataset.pixel_array, dataset), dataset)
    shown = (shown[..., None] - low) / (high - low)
    return 1 - shown if dataset.PhotometricInterpretation == "MONOCHROME1" else shown


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_real_file_that_pydicom_decodes_equals_pydicom(real_images):
    paths = sorted(real_images("dicom.tar.xz").glob("dicom/*.dcm"))
    equal = 0
    windows = 0
    for path in paths:
        dataset = pydicom.dcmread(path, force=True)
        try:
            dataset.pixel_array  # noqa: B018
        except (AttributeError, RuntimeError):
            continue
        picture = ImageFile(str(path))
        values = picture.values()
        assert np.array_equal(values, by_pydicom(dataset)), path.name
        assert values.shape == (*picture.shape, picture.bands.count) and values.dtype == picture.bands.dtype
        equal += 1
        if "VOILUTSequence" in dataset:
            assert np.allclose(picture.values(window="file") * 65535, pixels.apply_voi(values, dataset), atol=0.01)
        if "WindowCenter" in dataset:
            assert np.abs(picture.values(window="file") - windowed_by_pydicom(dataset)).max() < 1e-6, path.name
            windows += 1
    assert len(paths) == 75 and equal >= 70 and windows >= 10


def test_real_files_of_one_picture_agree_whatever_their_byte_order(real_images):
    folder = real_images("dicom.tar.xz") / "dicom"
    for little, big in [("OBXXXX1A", "OBXXXX1A_expb"), ("gdcm-US-ALOKA-16", "gdcm-US-ALOKA-16_big")]:
        assert np.array_equal(*(ImageFile(f"{folder}/{name}.dcm").pixels() for name in (little, big)))
    assert ImageFile(f"{folder}/OT-PAL-8-face.dcm").pixels().std() > 20


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
@pytest.mark.parametrize("values", [STORED, STORED.astype("i2") - 2048], ids=["unsigned", "signed"])
def test_windows_follow_the_rescale_and_precede_inversion(photometric, function, values):
    dataset = dicom(values, photometric, 12, RescaleSlope=0.5, RescaleIntercept=-1000, VOILUTFunction=function)
    dataset.update({"WindowCenter": [-400, 40], "WindowWidth": [900, 80]})
    picture = ImageFile(save_dicom("a.dcm", dataset))
    assert np.abs(picture.values(window="file") - windowed_by_pydicom(dataset)).max() < 1e-6
    assert np.abs(picture.pixels() - 255 * windowed_by_pydicom(dataset)).max() < 0.51
    dataset.update({"WindowCenter": -700, "WindowWidth": 300, "VOILUTFunction": "LINEAR"})
    assert np.abs(picture.values(window=(-700, 300)) - windowed_by_pydicom(dataset)).max() < 1e-6


@pytest.mark.parametrize("rescale", [{}, {"RescaleSlope": 2, "RescaleIntercept": -7}], ids=str)
@pytest.mark.parametrize("values", [STORED, STORED.astype("i2") - 2048], ids=["unsigned", "signed"])
def test_monochrome1_equals_its_negative_in_monochrome2(rescale, values):
    negative = ~values if values.dtype.kind == "i" else 4095 - values
    expected = ImageFile(save_dicom("b.dcm", dicom(negative, "MONOCHROME2", 12, **rescale))).values()
    assert_reads_as(save_dicom("a.dcm", dicom(values, "MONOCHROME1", 12, **rescale)), expected)


def test_tables_and_a_file_without_a_window():
    squares = (np.arange(4000) ** 2 // 4000).astype(np.uint16)
    after_modality = squares[(STORED.astype(int) - 50).clip(0, 3999)][..., None]
    dataset = dicom(STORED, bits=12, ModalityLUTSequence=table(50, squares, 16))
    picture = assert_reads_as(save_dicom("a.dcm", dataset), after_modality)
    stretched = (after_modality - after_modality.min()) / np.ptp(after_modality)
    assert np.allclose(picture.values(window="file"), stretched, atol=1e-6)
    dataset.VOILUTSequence = table(0, np.arange(1000) // 4, 8)
    shown = ImageFile(save_dicom("a.dcm", dataset)).values(window="file")
    assert np.allclose(shown, after_modality.clip(max=999) // 4 / 255)


@pytest.mark.parametrize(
    "syntax",
    [
        uid.ImplicitVRLittleEndian,
        uid.DeflatedExplicitVRLittleEndian,
        uid.RLELossless,
        uid.JPEGLSLossless,
        uid.JPEG2000Lossless,
    ],
    ids=lambda syntax: syntax.keyword,
)
def test_the_middle_frame_has_its_own_rescale(syntax):
    frames = random_values((5, 40, 40), "u2") >> 4
    groups = [item(PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=n))[0] for n in range(5)]
    dataset = dicom(frames, bits=12, PerFrameFunctionalGroupsSequence=groups)
    if syntax.is_compressed:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax
    assert_reads_as(save_dicom("a", dataset), frames[2, ..., None] + 2.0)


def test_an_old_file_without_a_preamble():
    dataset = dicom(STORED)
    del dataset.file_meta
    dataset.save_as("a", implicit_vr=True, little_endian=True)
    assert_reads_as("a", STORED[..., None])


def test_a_missing_package_is_named():
    dataset = dicom(STORED, bits=12)
    dataset.compress(uid.JPEGLSLossless)
    save_dicom("a.dcm", dataset)
    dataset.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    save_dicom("b.dcm", dataset)
    script = """
import sys
from sslrun.data.images.decode import ImageFile, UnreadableImage
sys.modules.update(dict.fromkeys(["pydicom", "jpeg_ls", "pylibjpeg", "gdcm"]))
for name in ("a.dcm", "a.dcm", "b.dcm"):
    try:
        ImageFile(name).values()
    except UnreadableImage as error:
        print(error)
    if sys.modules["pydicom"] is None:
        del sys.modules["pydicom"]
"""
    said = subprocess.run([sys.executable, "-c", script], env=with_sslrun(), capture_output=True, text=True, check=True)
    without_pydicom, without_codec, without_depth = said.stdout.splitlines()
    assert "sslrun[dicom]" in without_pydicom and without_codec.endswith("pip install pyjpegls")
    assert without_depth.endswith("pylibjpeg-libjpeg")


def names_the_patient(text):
    return any(secret in text for secret in ("Quixote", "Zebedee", *PATIENT.values()))


def with_the_name_in_odd_places():
    """Yield files in which an element that is parsed holds the patient's name, as after a shift of the bytes."""
    name = PATIENT["PatientName"]
    odd = ("SpecificCharacterSet", "PhotometricInterpretation", "NumberOfFrames", "RescaleSlope", "WindowCenter")
    for keyword in (*odd, "VOILUTFunction", "Rows", "BitsStored", "TransferSyntaxUID"):
        dataset = dicom(STORED, WindowCenter=5, WindowWidth=9, RescaleIntercept=0, RescaleSlope=2)
        dataset.update({"SpecificCharacterSet": "ISO_IR 100", "NumberOfFrames": 1, "VOILUTFunction": "LINEAR"})
        content = Path(save_dicom("whole", dataset)).read_bytes()
        tag = pydicom.tag.Tag(keyword)
        at = content.index(np.array([tag.group, tag.element], "<u2").tobytes(), 132) + 6
        length = int.from_bytes(content[at : at + 2], "little")
        yield content[:at] + b"\x10\0" + name.ljust(16).encode() + content[at + 2 + length :]


def test_no_message_warning_or_log_names_the_patient(caplog, capfd):
    caplog.set_level(logging.DEBUG, "pydicom")
    files = list(with_the_name_in_odd_places())
    files += [files[5][:length] for length in range(140, len(files[5]), 23)]
    ours = []
    theirs = []
    for content in files:
        Path("a.dcm").write_bytes(content)
        for said, read in (
            (ours, lambda: ImageFile("a.dcm").pixels()),
            (theirs, lambda: by_pydicom(pydicom.dcmread("a.dcm"))),
        ):
            caplog.clear()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    read()
                except Exception as error:
                    assert said is theirs or isinstance(error, UnreadableImage)
                    said += traceback.format_exception(error)
            said += [caplog.text, *(str(warning.message) for warning in caught), *capfd.readouterr()]
    assert names_the_patient("".join(theirs)), "the files must tempt pydicom"
    assert not names_the_patient("".join(ours))
    assert logging.getLogger("pydicom").level == logging.DEBUG


def test_a_run_folder_does_not_name_the_patient():
    Path("scans").mkdir()
    for number in range(24):
        save_dicom(
            f"scans/IM{number}", dicom(random_values((16, 16), "i2", number), RescaleSlope=1, RescaleIntercept=-9)
        )
    for number, content in enumerate(with_the_name_in_odd_places()):
        Path(f"scans/odd{number}.dcm").write_bytes(content)
    keys = ["data=folder", "data.path=scans", "data.window=file", "data.max_bad_fraction=0.5", "train.batch_size=8"]
    output = Command("train", *TINY, *keys, "train.steps=4", "run.dir=run").wait()
    assert "damaged" in Path("run/skipped.tsv").read_text()
    files = [path.read_bytes().decode("latin-1") for path in Path("run").rglob("*") if path.is_file()]
    assert not names_the_patient("".join([output, *files]))
