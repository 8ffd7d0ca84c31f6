"""A Dataset as a source, against the same images in a folder."""

import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from sslrun import UserError
from sslrun.api import open_datasets as opening
from sslrun.data.config import DataConfig
from sslrun.data.fingerprint import fingerprint, same_data
from sslrun.data.source import UnreadableImage, bands_of, values_of
from sslrun.data.splits import open_splits
from sslrun.weights.preprocessing import Preprocessing
from tests.support.band_files import random_values
from tests.support.images import texture, write_classes

PIXELS = texture(12, 10)


def opened(dataset, val_dataset=None):
    return open_splits(DataConfig(name="python", size=16), datasets=opening.open_datasets(dataset, val_dataset, None))


def folder(path):
    return open_splits(DataConfig(name="folder", path=str(path), size=16)).train


@pytest.fixture
def files(tmp_path):
    colours = Image.fromarray(texture(64, 48))
    turned = Image.Exif()
    turned[0x0112] = 6
    colours.save(tmp_path / "a.jpg")
    colours.save(tmp_path / "b.jpg", exif=turned)
    colours.convert("L").save(tmp_path / "c.png")
    Image.fromarray(np.dstack([colours, texture(64, 48, 1)[..., 0]])).save(tmp_path / "d.png")
    colours.convert("P").save(tmp_path / "e.png")
    Image.fromarray(texture(64, 48)[..., 0].astype(np.uint16) * 200).save(tmp_path / "f.png")
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize(
    "form", [str, Path, Path.read_bytes, Image.open, lambda path: Image.open(io.BytesIO(path.read_bytes()))]
)
def test_a_file_gives_a_folders_pixels_at_every_reduction(files, tmp_path, form):
    source, expected = opened([form(path) for path in files]).train, folder(tmp_path)
    for index in range(len(files)):
        assert source.open(index).reductions == expected.open(index).reductions
        for reduction in expected.open(index).reductions:
            assert np.array_equal(source.open(index).pixels(reduction), expected.open(index).pixels(reduction))


@pytest.mark.parametrize(
    ("form", "indices"),
    [
        (Image.Image.copy, range(6)),
        (np.array, [0, 2, 3, 5]),
        (transforms.PILToTensor(), [0, 2, 3]),
        (transforms.ToTensor(), [0, 2, 3]),
        (lambda image: np.array(image) / 255, [0, 2, 3]),
    ],
)
def test_a_decoded_image_gives_a_folders_pixels(files, tmp_path, form, indices):
    source = opened([form(Image.open(files[index])) for index in indices]).train
    for position, index in enumerate(indices):
        assert np.array_equal(source.open(position).pixels(), folder(tmp_path).open(index).pixels())


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", ">u2", "i2", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("count", [1, 5, 13, 256])
def test_arrays_and_tensors_keep_their_values(dtype, count):
    values = random_values((20, 20, count), dtype)
    native = torch.from_numpy(values.astype(values.dtype.newbyteorder("=")))
    source = opened([values, values.transpose(2, 0, 1), native.permute(2, 0, 1)]).train
    for index in range(3):
        assert bands_of(source.open(index))[:3] == (count, native.numpy().dtype, (dtype, count) == ("u1", 1))
        assert np.array_equal(values_of(source.open(index), (2, 3, 5, 7)), values[2:7, 3:10])
    assert len(set(fingerprint(source)["samples"].values())) == 1 and len(fingerprint(source)["samples"]) == 3
    assert not same_data(fingerprint(source), fingerprint(opened([values[::-1]] * 3).train))


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
def test_deep_pillow_images_keep_their_values(dtype):
    values = random_values((9, 7, 1), dtype)
    picture = opened([Image.fromarray(values[..., 0])]).train.open(0)
    assert not bands_of(picture).ordinary and np.array_equal(values_of(picture), values)


@pytest.mark.parametrize(
    ("image", "ordinary"),
    [
        (transforms.ToTensor()(np.dstack([PIXELS, PIXELS[..., 0]])), True),
        (transforms.ToTensor()(PIXELS[..., :1]).half(), True),
        (transforms.Resize(7)(transforms.ToTensor()(PIXELS)), True),
        (PIXELS.astype(np.int64), True),
        (np.random.default_rng(0).random((8, 8, 4)), False),
        (np.random.default_rng(0).random((8, 8)), False),
        (PIXELS.astype(np.uint16), False),
        (PIXELS * 1.0, False),
    ],
)
def test_only_eight_bit_pictures_are_ordinary_whatever_their_type(image, ordinary):
    assert bands_of(opened([image]).train.open(0)).ordinary == ordinary


@pytest.mark.parametrize("photograph", [PIXELS, PIXELS[..., 0]], ids=["rgb", "grey"])
def test_normalised_photographs_get_a_warning_and_have_no_rgb_pixels(caplog, photograph):
    opened([PIXELS * 10.0 - 1000, PIXELS / 255])
    assert not caplog.text
    source = opened([photograph / 128 - 1]).train
    assert "leave out any Normalize" in caplog.text
    with pytest.raises(UnreadableImage, match="outside 0 to 1"):
        source.open(0).pixels()


@pytest.mark.parametrize(
    ("labels", "numbers", "classes"),
    [
        ([2, np.int32(0), torch.tensor(1), torch.tensor([1]), 2.0], [2, 0, 1, 1, 2], ["0", "1", "2"]),
        (["dog", None, np.str_("cat"), ""], [1, -1, 0, -1], ["cat", "dog"]),
        ([1, -1, 0, float("nan")], [1, -1, 0, -1], ["0", "1"]),
        ([0, 0], [-1, -1], []),
    ],
)
def test_labels(labels, numbers, classes):
    source = opened([(PIXELS, label) for label in labels]).train
    assert (source.labels.tolist(), source.classes) == (numbers, classes)


def test_validation_labels_match_by_class():
    write_classes(Path("train"), 6, 0)
    write_classes(Path("val"), 4, 1, classes=("bee", "cat"))
    assert opened(ImageFolder("train"), ImageFolder("val")).val.labels.tolist() == [1, 1, 2, 2]
    assert opened(Subset(ImageFolder("train"), [0, 5]), Subset(ImageFolder("val"), [3])).val.labels.tolist() == [2]
    assert opened(ImageFolder("train"), [(PIXELS, "cat"), (PIXELS, "eel")]).val.labels.tolist() == [2, -1]
    assert opened(ImageFolder("train"), [(PIXELS, 2), (PIXELS, 7)]).val.labels.tolist() == [2, -1]
    numbered = TensorDataset(torch.zeros(3, 1, 8, 8), torch.arange(3))
    assert opened(numbered, ImageFolder("train")).val.labels.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("item", "complaint"),
    [
        ({"image": PIXELS}, "type dict.*Pillow image.*bytes or a path"),
        (None, "type NoneType"),
        ((PIXELS, 1, 2), "tuple of 3 values"),
        ((PIXELS, [1, 2]), "label of type list"),
        ((PIXELS, torch.ones(3)), r"label of shape \[3\]"),
        ((PIXELS, 0.5), "label 0.5"),
        (np.zeros((12, 12, 257)), r"array of shape \[12, 12, 257\], which is no image of 1 to 256 channels"),
        (torch.zeros(12, 12, 6), "channels seem to be last"),
        (torch.from_numpy(PIXELS), r"tensor of shape \[12, 10, 3\]"),
        (PIXELS * 1j, "type complex128"),
    ],
)
def test_a_wrong_item_is_refused_with_its_index(item, complaint):
    with pytest.raises(UserError, match=rf"(?s)^val_dataset\[3\] .*{complaint}"):
        opened([PIXELS], [PIXELS] * 3 + [item, PIXELS])


@pytest.mark.parametrize(
    ("dataset", "complaint"),
    [
        ("photos", "data.path"),
        (iter([]), "__len__"),
        ([], "empty"),
        (list, r"len\(dataset\) raised TypeError"),
        ({"train": [PIXELS]}, "keys such as 'train'"),
        (PIXELS, "which is one image"),
    ],
)
def test_what_is_no_dataset_is_refused(dataset, complaint):
    with pytest.raises(UserError, match=complaint):
        opened(dataset)


class Computed:
    def __init__(self, length, item):
        self.length, self.item, self.reads = length, item, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return self.item(index)


def test_an_exception_of_the_dataset_is_shown_with_its_index():
    with pytest.raises(UserError, match=r"(?s)^dataset\[4\] raised ZeroDivisionError.*in __getitem__"):
        opened(Computed(6, lambda index: (PIXELS, 1 // (index - 4))))


def test_random_transforms_are_refused():
    flips = random.Random(0)
    with pytest.raises(UserError, match="different each time"):
        opened(Computed(40, lambda index: PIXELS[:, :: flips.choice([1, -1])]))


@pytest.mark.parametrize("transform", [None, transforms.ToTensor()])
def test_a_damaged_file_is_unreadable_and_keeps_its_label(transform):
    write_classes(Path("train"), 6, 0)
    damaged = Path("train/bee/001.png")
    damaged.write_bytes(damaged.read_bytes()[:200])
    source = opened(ImageFolder("train", transform)).train
    assert source.labels.tolist() == folder("train").labels.tolist()
    with pytest.raises(UnreadableImage):
        source.open(2).pixels()


def test_targets_spare_reading_a_large_dataset_but_are_not_trusted(monkeypatch):
    monkeypatch.setattr(opening, "_SMALL", 100)
    dataset = Computed(1000, lambda index: (PIXELS, index % 2))
    dataset.targets, dataset.classes = [0, 1] * 500, ["even", "odd"]
    dataset.targets[1] = 0
    source = opened(dataset).train
    assert source.classes == ["even", "odd"] and dataset.reads < 200
    with pytest.raises(UserError, match=r"dataset\[1\] has the label 1, where 0"):
        source.open(1)
    dataset.targets = [1, 0] * 500
    source = opened(dataset).train
    assert (source.labels.tolist(), source.classes) == ([0, 1] * 500, ["0", "1"])


def test_workers_read_the_labels_of_a_huge_dataset(monkeypatch):
    monkeypatch.setattr(opening, "_SMALL", 100)
    monkeypatch.setattr(opening, "_READ_BY_ONE_PROCESS", 100)
    dataset = Computed(300, lambda index: (PIXELS, index % 3))
    assert opening.open_datasets(dataset, None, 2).train.labels.tolist() == [0, 1, 2] * 100
    assert dataset.reads < 200


def test_one_other_image_or_label_makes_another_dataset():
    items = [(texture(8, 8, index), index % 2) for index in range(100)]
    before = fingerprint(opened(items).train)
    assert same_data(before, fingerprint(opened(list(items)).train))
    for other in [(PIXELS, 1), (items[1][0], 0)]:
        assert not same_data(before, fingerprint(opened([items[0], other, *items[2:]]).train))


def test_the_preprocessing_of_load_takes_a_datasets_arrays_and_tensors():
    preprocess = Preprocessing(size=8)
    expected = preprocess(Image.fromarray(PIXELS))
    assert torch.equal(preprocess(PIXELS), expected)
    assert torch.equal(preprocess(transforms.ToTensor()(PIXELS)), expected)
    with pytest.raises(UserError, match="gives an image of type int"):
        preprocess(7)
