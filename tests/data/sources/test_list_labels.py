"""Several labels for an image, repeated rows and sparse label ids."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest

from sslrun.data.config import DataConfig
from sslrun.data.index import labels as labels_module
from sslrun.data.index import repeats
from sslrun.data.index.index import Index, Names
from sslrun.data.index.labels import with_a_class_for_every_number
from sslrun.data.source import Labelling
from sslrun.data.splits import open_splits
from sslrun.errors import UserError
from tests.support.archives import write_parquet
from tests.support.layouts import following_advice, labels_by_file, opened, write_images, write_lines, write_pack
from tests.support.tars import write_tar

NAMES = [f"{number}.png" for number in range(6)]
CLASSES = ["bus", "car", "hot dog"]


@pytest.fixture(autouse=True)
def _files(_in_a_scratch_folder):
    write_images(*NAMES)


def write_table(rows, path="list.csv"):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)


def listed(rows, **keys):
    write_table(rows)
    return opened(name="filelist", path="list.csv", **keys)


def in_cells(cell):
    return lambda truth: [("path", "labels"), *((name, cell(labels)) for name, labels in truth.items())]


def one_hot(yes, no):
    return lambda truth: [
        ("image", *CLASSES),
        *((name, *(yes if kind in labels else no for kind in CLASSES)) for name, labels in truth.items()),
    ]


def boxes(truth):
    rows = [(name, 32, kind, box) for name, labels in truth.items() for kind in labels or [""] for box in range(2)]
    random.Random(0).shuffle(rows)
    return [("filename", "width", "class", "xmin"), *((f"{'./' * row[3]}{row[0]}", *row[1:]) for row in rows)]


FORMS = {
    "bars": in_cells("|".join),
    "Python": in_cells(repr),
    "JSON": in_cells(json.dumps),
    "NumPy": in_cells(lambda labels: str(np.array(labels))),
    "one-hot": one_hot(1, 0),
    "floats with gaps": one_hot("1.0", ""),
    "np.savetxt": one_hot(f"{1:.18e}", f"{0:.18e}"),
    "booleans": one_hot(True, False),
    "CelebA": one_hot(1, -1),
    "boxes": boxes,
}


@pytest.mark.parametrize("form", FORMS)
def test_random_sets_of_labels_read_back_in_each_form(form):
    for seed in range(5):
        rng = random.Random(seed)
        truth = {name: sorted(rng.sample(CLASSES, rng.randrange(4))) for name in NAMES} | {"3.png": CLASSES}
        source = listed(FORMS[form](truth)).train
        assert labels_by_file(source) == truth
        assert source.labels.tolist() == [-1] * 6 and source.ignored_labels is None


@pytest.mark.parametrize("form", FORMS)
def test_one_label_for_each_image_stays_an_ordinary_label_in_each_form(form):
    truth = {name: [CLASSES[number % 3]] for number, name in enumerate(NAMES)}
    source = listed(FORMS[form](truth)).train
    assert labels_by_file(source) == truth and source.label_sets is None


@pytest.mark.parametrize("cells", [("16 0", "7"), ("[16, 0]", "[7]"), ("[16.  0.]", "7.0"), ("16;0", "7")])
def test_several_numbers_in_a_cell(cells):
    source = listed([("path", "target"), *zip(NAMES, cells, strict=False)]).train
    assert labels_by_file(source) == {"0.png": ["0", "16"], "1.png": ["7"]}
    assert source.label_values.tolist() == [0, 7, 16]


def test_a_one_hot_vector_in_a_cell_or_after_a_path():
    expected = {"0.png": ["0", "2"], "1.png": ["1"]}
    assert labels_by_file(listed([("0.png", "[1, 0, 1]"), ("1.png", "[0, 1, 0]")]).train) == expected
    write_lines("list.txt", "0.png 1 0 1", "1.png 0 1 0")
    assert labels_by_file(following_advice(name="filelist", path="list.txt")[0].train) == expected
    assert labels_by_file(opened(name="filelist", path="list.txt", label_column="2..4").train) == expected


@pytest.mark.parametrize("kind", ["filelist", "parquet"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[1, 0], None, [0, 1], [1, 0]], [["0"], [], ["1"], ["0"]]),
        ([[1, 0, -1], [0, 1, 0], [], [0, 1, 1]], [["0"], ["1"], [], ["1", "2"]]),
        ([[1, 1, 1], [0, 0, 0], [2, 2], [0]], [["1"], ["0"], ["2"], ["0"]]),
        ([[1, 0], [0, 1], [5, 7], [3, 0]], [["0", "1"], ["0", "1"], ["5", "7"], ["0", "3"]]),
    ],
)
def test_the_whole_column_says_whether_lists_are_one_hot(kind, cells, expected):
    path = "list.parquet"
    if kind == "parquet":
        write_parquet(path, [Path(name).read_bytes() for name in NAMES[:4]], {"label": cells}, row_group_size=2)
    else:
        path = "list.jsonl"
        write_lines(path, *(json.dumps({"path": NAMES[row], "label": cell}) for row, cell in enumerate(cells)))
    splits = opened(name=kind, path=path)
    assert (list(labels_by_file(splits.train).values()), splits.warnings) == (expected, [])


def test_marks_of_unequal_length_are_not_classes_in_silence():
    (warning,) = listed([("0.png", "[1, 0, 1]"), ("1.png", "[0, 1]")]).warnings
    assert "differ in length, so 0 and 1 are read as classes" in warning


def test_a_name_with_brackets_stays_whole():
    source = listed([("0.png", "[left] hand [raised]"), ("1.png", "['hand [left]']")]).train
    assert labels_by_file(source) == {"0.png": ["[left] hand [raised]"], "1.png": ["hand [left]"]}


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["cat", "[cat]", "[no idea]"], [["cat"], ["[cat]"], ["[no idea]"]]),
        (["cat", "[cat]", "[cat, dog]"], [["cat"], ["cat"], ["cat", "dog"]]),
        (["[cat]", "[dog]", ""], [["cat"], ["dog"], []]),
    ],
)
def test_a_bare_name_in_brackets_keeps_them_only_among_plain_names(cells, labels):
    source = listed(list(zip(NAMES, cells, strict=False))).train
    assert list(labels_by_file(source).values()) == labels


@pytest.mark.parametrize("separator", [" ", ";", ", "])
def test_other_separators_get_their_key(separator):
    truth = {"0.png": ["rust", "scab"], "1.png": ["scab"], "2.png": ["rust"]}
    write_table(in_cells(separator.join)(truth))
    splits, typed = following_advice(name="filelist", path="list.csv")
    assert (labels_by_file(splits.train), typed) == (truth, 1)


def test_names_of_several_words_stay_whole():
    classes = ["gull", "herring gull", "tench, Tinca tinca"]
    splits = listed([("path", "label"), *zip(NAMES, classes, strict=False)])
    assert (splits.train.classes, splits.warnings) == (classes, [])
    assert listed([("0.png", "a|b")], label_separator="none").train.classes == ["a|b"]


def test_one_hot_columns_among_others_as_in_chexpert():
    header = ("Path", "Sex", "Age", "No Finding", "Edema", "Effusion (left)")
    rows = [header, ("0.png", "F", 68, "", "1.0", "-1.0"), ("1.png", "M", 87, "1.0", "0.0", "")]
    write_table(rows)
    source = following_advice(name="filelist", path="list.csv")[0].train
    assert labels_by_file(source) == {"0.png": ["Edema"], "1.png": ["No Finding"]}
    assert source.ignored_labels.tolist() == [[False, False, True], [False, False, False]]
    assert listed(rows, label_column="6,edema").train.classes == ["Effusion (left)", "Edema"]
    with pytest.raises(UserError, match=r"line 2 .* has '68' in the column 'Age'"):
        listed(rows, label_column="Age..Edema")


def test_vissls_matrices_survive_a_pack_and_other_classes_for_validation():
    matrix = np.array([[1, 0, -1], [0, 1, 1], [-1, 0, 0]])
    np.save("train_images.npy", np.array(NAMES[:3]))
    np.save("train_labels.npy", matrix)
    write_table([("path", "2", "9", "0"), ("4.png", 1, 1, -1), ("5.png", 0, 0, 1)], "val.csv")
    write_pack("pack/train", opened(name="filelist", path="train_images.npy").train)
    write_pack("pack/val", opened(name="filelist", path="val.csv").train)
    for keys in ({"name": "filelist", "path": "train_images.npy", "val_path": "val.csv"}, {"name": "packed"}):
        splits = opened(**{"path": "pack", **keys})
        np.testing.assert_array_equal(splits.train.label_sets.astype(int) - splits.train.ignored_labels, matrix)
        assert (splits.val.label_sets.astype(int) - splits.val.ignored_labels).tolist() == [[-1, 0, 1], [1, 0, 0]]
        assert "1 of the validation images' classes" in splits.warnings[-1] and "'9'" in splits.warnings[-1]
    as_webdataset = opened(name="shards", path="pack/train").train
    assert as_webdataset.label_sets.tolist() == (matrix == 1).tolist()


def test_several_labels_in_tar_files():
    write_tar("a.tar", {"a.jpg": b"1", "a.cls": b"3 5\n", "b.jpg": b"2", "b.json": b'{"label": [5]}'})
    assert opened(name="shards", path="a.tar").train.label_sets.tolist() == [[True, True], [False, True]]


def test_repeats_are_told_by_name_and_not_by_hash(monkeypatch):
    monkeypatch.setattr(repeats, "hash", len, raising=False)
    assert repeats.first_rows(Names.of(["a", "b", "cc", "a", "x/../b"])).tolist() == [0, 1, 2, 0, 1]


def test_repeated_rows_are_named_and_may_be_kept():
    rows = [("1.png", "a"), ("0.png", "b"), ("1.png", "a")]
    splits = listed(rows)
    assert splits.train.labels.tolist() == [0, 1] and "3 rows name 2 images, and '1.png'" in splits.warnings[0]
    assert listed(rows, repeated_rows="keep").train.labels.tolist() == [0, 1, 0]


def test_too_many_pairs_of_image_and_class_are_refused(monkeypatch):
    monkeypatch.setattr(labels_module, "_MOST_SET_ENTRIES", 5)
    with pytest.raises(UserError, match="2 images with several labels out of 3 classes"):
        listed([("0.png", "a|b"), ("1.png", "c")])


SPARSE = [("0.png", 40), ("1.png", 7), ("2.png", ""), ("3.png", 40)]
AS_BEFORE = Labelling(np.array([40, 7, -1, 40]), list(map(str, range(41))))


def test_sparse_ids_are_as_many_classes_as_occur_and_keep_their_values():
    write_lines("val.txt", "4.png 40", "5.png 8")
    splits = listed(SPARSE, val_path="val.txt")
    assert (splits.train.classes, splits.train.labels.tolist()) == (["7", "40"], [1, 0, -1, 1])
    assert splits.val.labels.tolist() == [1, -1]
    assert splits.train.label_values.tolist() == splits.val.label_values.tolist() == [7, 40]
    spread = with_a_class_for_every_number(splits.train)
    assert (spread.labels.tolist(), spread.classes) == (AS_BEFORE.labels.tolist(), AS_BEFORE.classes)


def test_an_earlier_runs_index_keeps_its_classes_and_an_earlier_pack_loses_the_unused():
    write_lines("val.txt", "4.png 40", "5.png 8")
    now = listed(SPARSE)
    stored = Index.of(Names.of(NAMES[:4]), AS_BEFORE)
    assert stored.same_images(Index.from_bytes(now.listing))
    assert not stored.same_images(Index.from_bytes(listed([("0.png", 7), *SPARSE[1:]]).listing))
    continued = open_splits(DataConfig("filelist", "list.csv", "val.txt"), stored.to_bytes())
    assert (len(continued.train.classes), continued.val.labels.tolist()) == (41, [40, 8])
    write_pack("pack/train", continued.train)
    packed = opened(name="packed", path="pack").train
    assert (packed.labels.tolist(), packed.label_values.tolist()) == ([1, 0, -1, 1], [7, 40])
    on_the_pack = open_splits(DataConfig("packed", "pack", "val.txt"), Path("pack/train/index.npz").read_bytes())
    assert (len(on_the_pack.train.classes), on_the_pack.val.labels.tolist()) == (41, [40, 8])
