"""Deep and multi-band files through each source and through packs, and the files that are passed over."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.fileset import FileSet

from sslrun.commands.pack.write import write_pack
from sslrun.data.bands.settle import settle_bands
from sslrun.data.config import DataConfig, PackConfig
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.index import cache
from sslrun.data.source import bands_of, values_of
from sslrun.data.splits import open_splits
from sslrun.errors import UserError
from tests.support.band_files import dicom, random_values, save_dicom
from tests.support.images import write_image
from tests.support.tars import write_tar


@pytest.fixture(autouse=True)
def _with_a_folder(_in_a_scratch_folder):
    Path("d").mkdir()


def opened(name="folder", path="d", **keys):
    if name == "shards":
        write_tar("d.tar", {str(file.relative_to("d")): file.read_bytes() for file in sorted(Path("d").iterdir())})
        path = "d.tar"
    return open_splits(DataConfig(name, str(Path(path).absolute()), size=8, **keys))


def names_of(splits):
    return [Path(splits.train.name(index)).name for index in range(len(splits.train))]


def settled(**keys):
    return settle_bands(DataConfig(**keys), opened().train, None, has_rgb_weights=False)


def packed(shorter_side=None, **keys):
    write_pack(DataConfig("folder", "d", size=8, workers=0, **keys), PackConfig(shorter_side), Path("pack"))
    return opened("packed", "pack").train


@pytest.mark.parametrize("extension", ["tif", "npy", "dcm"])
def test_every_source_gives_the_same_values(extension):
    count = 1 if extension == "dcm" else 13
    images = [random_values((20, 20, count), "i2", seed) for seed in range(3)]
    files = [f"d/{number}.{extension}" for number in range(3)]
    writers = {
        "tif": tifffile.imwrite,
        "npy": np.save,
        "dcm": lambda path, values: save_dicom(path, dicom(values[..., 0])),
    }
    for file, values in zip(files, images, strict=True):
        writers[extension](file, values)
    Path("list.txt").write_text("".join(f"{file} class{number}\n" for number, file in enumerate(files)))
    Path("list.csv").write_text("".join(f"{number},{file}\n" for number, file in enumerate(files)))
    Path("catalog.json").write_text(json.dumps({"scenes": {"train": ["d", "<unused>"]}}))
    others = [("filelist", "list.txt"), ("filelist", "list.csv"), ("catalog", "catalog.json"), ("shards",), ()]
    for source in [*(opened(*place).train for place in others), packed(), opened("shards").train]:
        np.testing.assert_array_equal([values_of(source.open(index)) for index in range(len(source))], images)
    assert len(opened("filelist", "list.txt").train.classes) == len(opened("filelist", "list.csv").train.classes) == 3


@pytest.mark.parametrize("kind", ["folder", "shards"])
def test_arrays_beside_images_are_side_files(kind):
    for number in range(3):
        write_image(Path(f"d/{number}.jpg"))
        np.save(f"d/{number}.depth.npy", np.zeros((20, 24)))
    splits = opened(kind)
    assert names_of(splits) == ["0.jpg", "1.jpg", "2.jpg"] and "passed over 3 .npy files" in splits.warnings[0]


@pytest.mark.parametrize("kind", ["folder", "shards"])
def test_labels_beside_arrays_are_no_images(kind):
    for name, values in {"a": np.zeros((9, 9)), "a_mask": np.zeros((9, 9)), "labels": np.eye(2), "y": [1]}.items():
        np.save(f"d/{name}.npy", values)
    splits = opened(kind)
    assert names_of(splits) == ["a.npy"] and "passed over 3 .npy files" in splits.warnings[0]


def test_a_lists_column_of_arrays_does_not_displace_its_images():
    for number in range(30):
        np.save(f"d/{number}.npy", np.zeros((9, 9)))
        write_image(Path(f"d/{number or 'lost'}.png"))
    Path("list.csv").write_text("".join(f"d/{number}.npy,d/{number}.png,{number % 2}\n" for number in range(30)))
    assert names_of(opened("filelist", "list.csv")) == [f"{number}.png" for number in range(30)]


@pytest.mark.parametrize("kind", ["folder", "shards"])
def test_dicom_objects_without_an_image_are_counted(kind):
    image = np.zeros((9, 9), np.uint16)
    FileSet().write("d")
    for name in ("IM0001", "1.2.840.5", "b.IMA"):
        save_dicom(f"d/{name}", dicom(image))
    for number, storage in enumerate([uid.BasicTextSRStorage, uid.RTStructureSetStorage, uid.EncapsulatedPDFStorage]):
        save_dicom(f"d/{number}.dcm", dicom(image, SOPClassUID=storage))
    splits = opened(kind)
    assert names_of(splits) == ["1.2.840.5", "IM0001", "b.IMA"]
    assert "passed over 4 DICOM files without an image" in splits.warnings[0]


def test_no_class_of_dicom_images_is_passed_over():
    classes = [value for name, value in vars(uid).items() if "ImageStorage" in name]
    for number, storage in enumerate(classes):
        save_dicom(f"d/{number}.dcm", dicom(np.zeros((9, 9), np.uint16), SOPClassUID=storage))
    assert len(opened().train) == len(classes) > 50


def test_a_missing_extra_is_named_and_its_index_is_not_reused(monkeypatch):
    monkeypatch.setattr(cache, "MIN_IMAGES", 1)
    monkeypatch.setattr(cache, "SETTLED_S", -5)
    save_dicom("d/IM1", dicom(np.zeros((9, 9), np.uint16)))
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "pydicom", None)
        with pytest.raises(UserError, match=r"holds no images.\n.*1 DICOM files. Run pip install 'sslrun\[dicom\]'"):
            opened()
        write_image(Path("d/a.png"))
        assert names_of(opened()) == ["a.png"]
    assert names_of(opened()) == ["IM1", "a.png"]


@pytest.mark.parametrize("kind", ["folder", "shards"])
def test_other_image_files_are_counted(kind):
    write_image(Path("d/a.png"))
    for name in ("a.nii.gz", "b.nii.gz", "a.JXL", "a.czi", "a.pngx", "a.txt", "a.xml"):
        Path("d", name).write_bytes(Path("d/a.png").read_bytes() if "png" in name else b"text")
    assert "(1 .czi, 1 .jxl, 2 .nii.gz, 1 .pngx)" in opened(kind).warnings[0]


@pytest.mark.parametrize(("dtype", "count"), [("u2", 1), ("u2", 3), ("i2", 13), ("u1", 4), ("f4", 2), ("f8", 1)])
def test_a_pack_shrinks_bands_in_their_own_type_as_pillow_would(dtype, count):
    values = random_values((60, 90, count), dtype)
    np.save("d/a.npy", values)
    picture = packed(shorter_side=20).open(0)
    assert bands_of(picture)[:3] == (count, np.dtype(dtype), False)
    bands = [Image.fromarray(band.astype("f4")) for band in values.transpose(2, 0, 1)]
    expected = np.dstack([band.resize((30, 20), Image.Resampling.BILINEAR) for band in bands])
    assert np.abs(values_of(picture) - expected).max() < (0.01 if "f" in dtype else 0.55)


@pytest.mark.parametrize(("mark", "declared"), [(-9999, True), (-9999, False), (np.nan, False), (-3e38, False)])
def test_missing_values_do_not_seep_into_a_shrunk_image(mark, declared):
    values = np.full((64, 64), 700, np.float32)
    values[:, :33] = mark
    tifffile.imwrite("d/a.tif", values, extratags=[(42113, "s", 0, str(mark))] * declared)
    picture = packed(16, nodata=mark if mark == -9999 and not declared else None).open(0)
    np.testing.assert_allclose(values_of(picture)[..., 0], values[2::4, 2::4], rtol=1e-6)
    assert bands_of(picture).nodata == (-9999 if mark == -9999 else None)


def test_a_pack_keeps_a_dicom_file_whole_and_says_so(caplog):
    save_dicom("d/a.dcm", dicom(random_values((40, 40), "u2")))
    assert packed(shorter_side=16).content(0) == Path("d/a.dcm").read_bytes()
    assert "1 DICOM files keep their size" in caplog.text


@pytest.mark.parametrize(("kind", "padding"), [("SS", -2000), ("US", 2**16 - 2000)])
def test_the_padding_of_a_ct_slice_counts_in_no_estimate(kind, padding):
    values = np.random.default_rng(0).integers(0, 2000, (32, 32), np.int16)
    values[:8] = -2000
    dataset = dicom(values, RescaleSlope=1, RescaleIntercept=-1024)
    dataset.add_new("PixelPaddingValue", kind, padding)
    save_dicom("d/a.dcm", dataset)
    data = settled().data
    assert data.low[0] == pytest.approx(-1024, abs=20) and data.mean[0] == pytest.approx(0.5, abs=0.03)
    assert not PixelFormat.of(data).read(opened().train.open(0))[:8].any()


def test_padding_with_zero_does_not_mark_what_a_window_makes_black():
    dataset = dicom(np.repeat(np.uint16([100, 3000]), 512).reshape(32, 32))
    dataset.add_new("PixelPaddingValue", "US", 0)
    save_dicom("d/a.dcm", dataset)
    data, warnings = settled(window=[1500, 400])
    assert data.mean[0] == pytest.approx(0.5, abs=0.03) and not warnings


def test_a_window_for_other_files_and_unused_pages_get_a_warning():
    tifffile.imwrite("d/a.tif", random_values((3, 20, 20), "u1"), photometric="minisblack", metadata=None)
    assert "several pages, and only the first is used" in settled().warnings[0]
    assert "data.window applies only to DICOM" in settled(window=[40, 400]).warnings[0]
    assert not settled(channels="all").warnings


def test_a_pack_finds_an_undeclared_mark_before_it_averages():
    values = np.random.default_rng(0).integers(600, 800, (64, 64, 5), np.int16)
    values[:, :33] = -9999
    np.save("d/a.npy", values)
    picture = packed(16).open(0)
    assert bands_of(picture).nodata == -9999 and values_of(picture)[:, 8:].min() >= 600


@pytest.mark.parametrize(("signature", "count"), [(b"P5", 1), (b"P6", 3)])
def test_a_shrunk_ten_bit_photograph_keeps_its_brightness(signature, count):
    Path("d/a.ppm").write_bytes(signature + b" 32 32 1023\n" + np.full((32, 32, count), 802, ">u2").tobytes())
    picture = packed(16).open(0)
    assert (picture.pixels() == 200).all() and (values_of(picture) == 802).all()
