import csv
import io
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sslrun.data.config import DataConfig
from sslrun.data.splits import open_splits
from sslrun.errors import UserError
from tests.support.commands import with_sslrun
from tests.support.images import write_image

ROWS = [("cat/a.jpg", "2"), ("cat/b 1.JPG", "0"), ("dog/猫 é.png", "1"), ("dog/c.jpg", "2")]
CLEAN = "path,label\n" + "".join(f"{name},{label}\n" for name, label in ROWS)
WIDE_ENCODINGS = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
EXPECTED = [(name, int(label)) for name, label in ROWS]


@pytest.fixture(autouse=True)
def _files(_in_a_scratch_folder):
    for name, _ in ROWS:
        write_image(Path(name))


def opened(content, **keys):
    Path("list.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return open_splits(DataConfig("filelist", os.path.abspath("list.csv"), size=16, **keys))


def rows_of(source):
    return [(os.path.relpath(source.name(index)), source.labels[index]) for index in range(len(source))]


def lines(form):
    return "".join(form.format(name, label) + "\n" for name, label in ROWS)


FORMS = {
    "clean": CLEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without BOM": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "quotes": '"path","label"\n' + lines('"{}","{}"'),
    "backslashes": CLEAN.replace("/", "\\"),
    "blank rows": "\n,\n" + CLEAN.replace("\n", "\n\n , \n"),
    "title": "My images, as of May\n\n" + CLEAN,
    "padded title": "Images,\n,\n" + CLEAN,
    "title without header": "My images\n" + lines("{},{}"),
    "no header": lines("{},{}"),
    "no header, label first": lines("{1},{0}"),
    "header case": "File Name,LABEL\n" + lines("{},{}"),
    "column order": "id,Label,width,Path\n" + lines("7,{1},640,{0}"),
    "pandas index": ",path,label\n" + lines("9,{},{}.0"),
    "path before image": "image,path,label\n" + lines("cat/a.jpg,{},{}"),
    "masks first": "mask,image,class\n" + lines("cat/a.jpg,{},{}"),
    "spaces": "path , label\n" + lines(" {} , {} "),
    "empty columns": ",path,label,,\n" + lines(",{},{},,"),
    "joined lists": CLEAN.replace("dog/猫", "\ufeffpath,label\ndog/猫"),
    "comments": "# made by hand\n" + CLEAN + "# dog/old.jpg,1\n",
    "comment below the header": "id,path,label\n# note: label, path, id\n" + lines("7,{},{}"),
    "comment with a comma": "# exported today, by a script\n" + lines("{},{}"),
    "row commented out": "label,path\n" + lines("{1},{0}") + "# 1,dog/c.jpg\n",
    "comment after the label": lines("{} {} # checked"),
    "NumPy's header": "# id,label,path\n" + lines("7,{1},{0}"),
    "R's row names": '"path"\t"label"\n' + lines('"7"\t"{}"\t"{}"'),
    "columns between spaces": "path label split\n" + lines('"{}" {} train'),
    "masks by another name": "mask_path,img_path,label\n" + lines("cat/a.jpg,{},{}"),
    "captions": "path,caption,label\n" + lines('{},"two\nlines, ""quoted""",{}'),
    "ImageNet": lines("{} {}"),
    "ImageNet with header": "path label\n" + lines("{}   {}"),
    "ImageNet with quotes": lines('"{}" {}'),
    "find": lines("./{}\t{}"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_equals_the_clean_list(form):
    splits = opened(FORMS[form])
    assert (rows_of(splits.train), splits.train.classes, splits.warnings) == (EXPECTED, ["0", "1", "2"], [])


@pytest.mark.parametrize("form", ["{}", '"{}"', "{},", "{}\r"])
@pytest.mark.parametrize("header", ["", "path\n", "Holiday photos\n\nFile\n"])
def test_one_path_a_line(header, form):
    splits = opened(header + lines(form))
    assert (rows_of(splits.train), splits.warnings) == ([(name, -1) for name, _ in ROWS], [])


def test_delimiters_and_numbers_in_plain_paths_stay_part_of_them():
    names = ["x, y.jpg", "x; z 3.jpg", "#1.jpg", "scan 12"]
    for name in names:
        Path(name).write_bytes(Path("cat/a.jpg").read_bytes())
    assert rows_of(opened("\n".join(names)).train) == [(name, -1) for name in names]


def test_random_lists_read_back():
    """Written by the csv module, with awkward names and labels."""
    for seed in range(60):
        rng = random.Random(seed)

        def word(rng=rng):
            return "w" + "".join(rng.choices("ab ,;'\"|#é猫1.", k=rng.randrange(5))) + "x"

        rows = [(f"{seed}/{word()}/{n}{word()}.png", rng.choice([word(), "tabby cat", ""])) for n in range(6)]
        for name, _ in rows:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).touch()
        header = rng.random() < 0.6
        order = rng.sample(range(3 if header else 2), 3 if header else 2)
        table = [(rng.choice(["path", "Image"]), rng.choice(["label", "CLASS"]), "notes")] * header
        table += [(name.replace("/", rng.choice("/\\")), label, word()) for name, label in rows]
        text = io.StringIO(newline="")
        ending, quoting = rng.choice(["\n", "\r\n"]), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(text, delimiter=rng.choice(",;\t"), lineterminator=ending, quoting=quoting)
        writer.writerows([["A title"]] * rng.randrange(2))
        for row in table:
            writer.writerows([[row[column] for column in order], *[[]] * rng.randrange(2)])
        source = opened(
            text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])), label_separator="none"
        ).train
        assert [(name, [*source.classes, ""][label]) for name, label in rows_of(source)] == rows, text.getvalue()


@pytest.mark.parametrize(
    ("labels", "numbers", "classes"),
    [
        (["10", "9", "09", "9.0"], [1, 0, 0, 0], 2),
        (["1.2e+01", "0.000000000000000000e+00", "\uff13", "3"], [2, 0, 1, 1], 3),
        (["1", "", "-1", "NA"], [0, -1, -1, -1], 1),
        (["20240102", "9", "9", "20240101"], [2, 0, 0, 1], 3),
        (["dog", "cat", "N/A", "NA"], [2, 1, -1, 0], 3),
    ],
)
def test_labels(labels, numbers, classes):
    source = opened("".join(f"{name},{label}\n" for (name, _), label in zip(ROWS, labels, strict=True))).train
    assert (source.labels.tolist(), len(source.classes)) == (numbers, classes)


@pytest.mark.parametrize(
    ("label", "doubt"), [("CAT", "'CAT' and 'cat' look alike"), ("cat.", "look alike"), ("1.200", "not a whole number")]
)
def test_a_slip_in_a_label_gets_a_warning(label, doubt):
    (warning,) = opened(f"cat/a.jpg;{label}\ndog/c.jpg;{'cat' if 'alike' in doubt else 2}\n").warnings
    assert doubt in warning


def test_names_in_any_script_are_found_in_a_job_without_a_locale():
    Path("list.csv").write_text(CLEAN, encoding="utf-8")
    script = (
        "import os; from sslrun.data.sources.filelist import DataConfig, Place, index_list;"
        "index = index_list(Place('list.csv', '', DataConfig()), None, []);"
        "assert sum(map(os.path.exists, index.names)) == 4"
    )
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", script], env=with_sslrun() | ascii_only, check=True)


def test_an_unclear_label_column_is_not_guessed():
    text = "file,photographer,species\n" + lines("{},Ann,{}")
    splits = opened(text)
    assert not splits.train.classes and "data.label_column to one of 'photographer', 'species'" in splits.warnings[0]
    assert (
        rows_of(opened(text, label_column="Species").train) == rows_of(opened(text, label_column="3").train) == EXPECTED
    )
    assert not opened(CLEAN, label_column="none").train.classes
    assert not opened("path,caption\n" + lines("{},photo {}")).train.classes
    splits = opened("Datei;Klasse\n" + lines("{};{}"))
    assert rows_of(splits.train) == EXPECTED and "'Klasse' for labels" in splits.warnings[0]


def test_rows_that_name_no_image_are_counted_and_a_missing_file_stays_listed():
    splits = opened(CLEAN + "gone.jpg,1\nThumbs.db,0\nTotal,5\n")
    assert rows_of(splits.train) == [*EXPECTED, ("gone.jpg", 1)]
    assert splits.warnings == ["data.path: passed over 2 rows that name no image, such as line 7: 'Thumbs.db'."]


def test_roots_and_absolute_paths():
    Path("lists").mkdir()
    config = DataConfig("filelist", os.path.abspath("lists/a.txt"), size=16)
    for form in ("../{} {}", os.getcwd() + "/{} {}"):
        Path(config.path).write_text(lines(form))
        assert rows_of(open_splits(config).train) == EXPECTED
    config.root = os.getcwd()
    for form in ("{} {}", "/{} {}", "D:\\My data\\{},{}"):
        Path(config.path).write_text(lines(form))
        assert rows_of(open_splits(config).train) == EXPECTED
    assert "reading the list's 'D:/My data/' as" in open_splits(config).warnings[0]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("", {}, "names no images"),
        ("path,label\n", {}, "names no images"),
        (lines("images/{},{}"), {}, "first 4 files exists, such as .*/images/cat/a.jpg'.\nSet data.root"),
        (CLEAN + "cat/a.jpg,1,2\n", {}, "line 6 .* has 3 columns where the list has 2"),
        ("path,label\n" + lines("{},gull, kind {}"), {}, "line 2 .* has 3 columns where the list has 2"),
        (CLEAN, {"encoding": "utf-16"}, "list.csv"),
        (CLEAN.replace(",0", ',"0'), {}, "line 3 .* opens a quote"),
        (lines("{} {} 7"), {}, "line 1 .* several labels"),
        (CLEAN.encode("cp1252", "ignore"), {}, "not in UTF-8, after 'dog/ '.*\n.*data.encoding=cp1252"),
        (CLEAN, {"label_column": "lable"}, "Did you mean label"),
        (CLEAN, {"labels": "labels.npy"}, "only with a .npy list"),
        (b"PK\3\4 a workbook", {}, "Save the list as CSV"),
        ("x" * 2**21, {}, "a line of over a million characters"),
    ],
    ids=range(13),
)
def test_refusals(content, keys, message):
    with pytest.raises(UserError, match=message):
        opened(content, **keys)


def test_a_missing_image_does_not_switch_to_the_masks():
    splits = opened("image,mask,label\ngone.jpg,cat/a.jpg,1\n" + lines("{},cat/a.jpg,{}"))
    assert rows_of(splits.train) == [("gone.jpg", 1), *EXPECTED]
    assert "several columns name images. Taking column 1" in opened(lines("{},cat/a.jpg,{}")).warnings[0]


def test_row_numbers_for_labels_get_a_warning():
    numbered = "0 cat/a.jpg\n" + "".join(f"{row} cat/{row}.jpg\n" for row in range(1, 30))
    assert "may be row numbers" in opened(numbered).warnings[0]


def test_padded_class_folders_match_a_lists_numbers():
    for name in ("01", "02"):
        write_image(Path("held out", name, "1.png"), seed=1)
    splits = opened(lines("{},0{}"), val_path="held out")
    assert splits.val.labels.tolist() == [1, 2] and not splits.warnings


def test_a_named_encoding():
    assert rows_of(opened(CLEAN.encode("utf-16-le"), encoding="utf-16").train) == EXPECTED
    write_image(Path("café.png"))
    assert rows_of(opened("café.png;1".encode("cp1252"), encoding="cp1252").train) == [("café.png", 0)]
    appended_to_a_utf8_header = "path;label\n".encode("utf-8-sig") + "café.png;1".encode("cp1252")
    assert rows_of(opened(appended_to_a_utf8_header, encoding="cp1252").train) == [("café.png", 0)]


@pytest.mark.parametrize("named", [None, "cp1252"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", WIDE_ENCODINGS)
def test_a_list_in_utf16_or_utf32_is_read_whatever_is_named(encoding, mark, named):
    """One `data.encoding` serves the training and the validation list."""
    assert rows_of(opened((mark + lines("{},{}")).encode(encoding), encoding=named).train) == EXPECTED


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS takes only UTF-8 for a file's name")
def test_a_name_that_is_not_text_is_read_once_the_encoding_is_named():
    name = os.fsdecode(b"caf\xe9.png")
    write_image(Path(name))
    assert rows_of(opened(b"caf\xe9.png,1", encoding="utf-8").train) == [(name, 0)]


def npy_pair(labels, prefix="train", dtype=str):
    np.save(f"{prefix}_images.npy", np.array([os.fsencode(n) if dtype is bytes else n for n, _ in ROWS], dtype))
    np.save(f"{prefix}_labels.npy", np.array(labels))
    return [f"{prefix}_images.npy", f"{prefix}_labels.npy"]


@pytest.mark.parametrize("dtype", [str, bytes])
@pytest.mark.parametrize("labels", [[2, 0, 1, 2], [[2.0], [0.0], [1.0], [2.0]], ["n3", "n1", "n2", "n3"]])
def test_vissls_pairs(labels, dtype):
    images, labels = npy_pair(labels, dtype=dtype)
    assert rows_of(open_splits(DataConfig("filelist", images)).train) == EXPECTED
    os.rename(labels, "other.npy")
    assert rows_of(open_splits(DataConfig("filelist", images, labels="other.npy")).train) == EXPECTED
    assert not open_splits(DataConfig("filelist", images)).train.classes


@pytest.mark.parametrize(
    ("labels", "dtype", "message"),
    [
        ([1, 2], str, "4 paths.* 2 labels"),
        (2 * np.eye(4), str, r"shape \(4, 4\)"),
        ([1] * 4, object, "not a plain .npy"),
    ],
)
def test_bad_pairs(labels, dtype, message):
    with pytest.raises(UserError, match=message):
        open_splits(DataConfig("filelist", npy_pair(labels, dtype=dtype)[0]))


def test_validation_may_be_a_folder_or_a_list_with_fewer_classes():
    text = lines("{0},{0:.3}")
    write_image(Path("held out/dog/1.png"))
    Path("val.txt").write_text("held out/dog/1.png dog\n")
    for path in ("held out", "val.txt"):
        assert opened(text, val_path=path).val.labels.tolist() == [1]


def catalog(entries, encoding="utf-8", **keys):
    Path("catalog.json").write_text(entries if isinstance(entries, str) else json.dumps(entries), encoding)
    return open_splits(DataConfig("catalog", os.path.abspath("catalog.json"), **keys))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_catalog(encoding):
    unused = {"train": ["<path_to_train>", "<unused>"], "val": ["<path_to_val>", "<unused>"]}
    lists = {"train": npy_pair([2, 0, 1, 2]), "val": npy_pair([1, 1, 1, 0], "val")}
    splits = catalog({"imagenet1k_folder": unused, "mine": lists}, encoding)
    assert rows_of(splits.train) == EXPECTED and splits.val.labels.tolist() == [1, 1, 1, 0]
    both = {"mine": lists, "folder": unused | {"train": [os.getcwd(), "<unused>"]}}
    splits = catalog(both, encoding, dataset="folder")
    assert (len(splits.train), splits.train.classes, splits.val) == (4, ["cat", "dog"], None)
    assert catalog(both, encoding, dataset="mine", split="val").train.labels.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("entries", "keys", "message"),
    [
        ({"a": {"train": ["."]}, "b": {"train": ["."]}}, {}, "needs data.dataset=NAME.\nThe catalog has: a, b"),
        ({"imagenet": {"train": ["."]}}, {"dataset": "imagnet"}, "Did you mean imagenet"),
        ({"a": {"train": ["<path>", "<unused>"]}}, {"dataset": "a"}, "only placeholders"),
        ({"a": {"val": ["."]}}, {}, "data.split=train is not an option"),
        ({"a": {"train": ["cats", "<unused>"]}}, {}, "the catalog's training images: the folder .* Did you mean cat"),
        ('{"a": {\n"train": ["."],}}', {}, "not valid JSON at line 2"),
        ("[]", {}, "not a catalog"),
    ],
)
def test_bad_catalogs(entries, keys, message):
    with pytest.raises(UserError, match=message):
        catalog(entries, **keys)
