"""Input that is deep, huge or damaged is read or refused by name."""

import os
import resource
import tarfile
from pathlib import Path

import numpy as np
import pytest

from sslrun.data.sources.folder import MOST_LEVELS
from sslrun.errors import UserError
from tests.support.layouts import labels_by_file, opened, write_images, write_lines
from tests.support.tars import write_tar


def test_folders_may_be_nested_to_the_limit_and_no_further():
    write_images("data/a.png", f"data/{'x/' * MOST_LEVELS}b.png")
    assert len(opened(path="data").train) == 2
    os.mkdir(f"data/{'x/' * (MOST_LEVELS + 1)}")
    with pytest.raises(UserError, match=r"nested more than 100 deep.\n.*data.exclude=x/x/x"):
        opened(path="data")
    assert len(opened(path="data", exclude="x/x/x").train) == 1


def test_links_that_multiply_are_refused():
    write_images("30/a.png")
    for level in range(30):
        os.mkdir(str(level))
        for name in "ab":
            Path(str(level), name).symlink_to(f"../{level + 1}")
    with pytest.raises(UserError, match="more than 100 times"):
        opened(path="0")


@pytest.mark.parametrize("row", [0, 250])
def test_a_long_cell_is_read_up_to_the_limit_and_then_refused_by_its_line(row):
    write_images("a.png", "b.png")

    def with_cell(cell):
        write_lines("list.csv", "path,label,mask", *["a.png,x,1"] * row, f"b.png,y,{cell}", "a.png,x,1")
        return opened(name="filelist", path="list.csv").train

    assert labels_by_file(with_cell("1 " * 100_000)) == {"a.png": ["x"], "b.png": ["y"]}
    for cell in ("1 " * 600_000, '"' + ("1" * 400_000 + "\n") * 3 + '"'):
        with pytest.raises(UserError, match=f"line {row + 2} of .* over a million characters"):
            with_cell(cell)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", f"a.png\n{'x' * 5000}.png", "line 2 .* longer than 4,096 characters"),
        ("a.jsonl", '"a.png"\n"b\\u0000.png"', "line 2 .* no valid text"),
        ("a.jsonl", '"a.png"\n"b\\ud800.png"', "line 2 .* no valid text"),
        ("a.jsonl", '"a.png"\n\n{"file_name": }', "line 3 .* not valid JSON"),
        ("a.jsonl", "[" * 100_000, "line 1 .* too deep"),
        ("a.jsonl", '"a.png"\n7', "line 2 .* no JSON object"),
        ("a.json", "[" * 100_000, "cannot be read as JSON"),
        ("a.json", '{"set": {"train": []}}', "use data=catalog"),
        ("a.json", '{"images": [{"id": 1}]}', "lacks or misuses 'file_name'"),
    ],
    ids=range(9),
)
def test_refusals(name, text, message):
    write_images("a.png")
    Path(name).write_text(text)
    with pytest.raises(UserError, match=message):
        opened(name="filelist", path=name)


def test_an_array_of_damaged_text_is_refused():
    np.save("a.npy", np.array([0x110000], np.uint32).view("U1"))
    with pytest.raises(UserError, match="its text is damaged"):
        opened(name="filelist", path="a.npy")


def test_a_tar_header_with_a_negative_size_is_refused():
    entries = [tarfile.TarInfo("a.jpg"), tarfile.TarInfo("b.jpg")]
    entries[1].size = -512
    Path("a.tar").write_bytes(b"".join(entry.tobuf(tarfile.GNU_FORMAT) for entry in entries) + bytes(1024))
    with pytest.raises(UserError, match="not a whole tar file"):
        opened(name="shards", path="a.tar")


def test_more_shards_than_may_be_open():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(map(int, os.listdir("/dev/fd"))) * 5 // 4 + 32
    for number in range(limit):
        write_tar(f"shards/{number:04}.tar", {"a.jpg": b"%d" % number})
    source = opened(name="shards", path="shards").train
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        contents = [source.content(index) for index in range(limit)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert contents == [b"%d" % number for number in range(limit)]
