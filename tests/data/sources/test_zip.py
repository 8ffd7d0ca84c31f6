"""Archives that zipfile wrote, against their unpacked folders and against zipfile's own reading."""

import io
import random
import struct
import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile

from sslrun.data.source import UnreadableImage
from sslrun.data.sources.zip import contents as zip_contents
from sslrun.data.sources.zip.directory import entries
from sslrun.errors import UserError
from tests.support.archives import files_in, opened, png, write_zip
from tests.support.images import write_classes
from tests.support.tars import contents

ARCHIVE = Path("data.zip")


def zipped(path=ARCHIVE, **keys):
    return opened("zip", path, **keys)


def listed(source):
    """Each image's path in its archive, and its class."""
    if source is None:
        return None
    return {source.name(i).partition(".zip/")[2]: name for i, (_, name) in enumerate(contents(source))}


def with_entry_changed(offset, value):
    """Overwrites a field of the directory's last entry."""
    content = bytearray(ARCHIVE.read_bytes())
    start = content.rindex(b"PK\1\2") + offset
    content[start : start + len(value)] = value
    ARCHIVE.write_bytes(content)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("zip64", [False, True])
def test_an_archive_reads_as_its_unpacked_folder(compression, zip64, monkeypatch):
    write_classes(Path("photos"), 12, seed=0, classes=("ant", "ant-lion", "bée"))
    Path("photos/ant/no extension").write_bytes(png(0))
    files = [(f"my set/{name}", content) for name, content in files_in("photos").items()]
    files += [("__MACOSX/my set/ant/._000.png", b"\0\5\x16\7"), ("my set/.DS_Store", b"?"), ("my set/ant/", b"")]
    random.Random(0).shuffle(files)
    if zip64:  # zipfile then writes what it would for 4 GiB.
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    write_zip(ARCHIVE, dict(files) | {"README.txt": b"Hello"}, compression)
    assert (b"PK\6\6" in ARCHIVE.read_bytes()) == zip64
    splits = zipped()
    assert contents(splits.train) == contents(opened("folder", "photos").train)
    assert splits.val is None and splits.warnings == []


def test_the_directory_agrees_with_zipfile_behind_a_program_and_before_a_comment():
    class Pipe(io.BytesIO):
        """zipfile then puts sizes and checksums behind the members."""

        def seek(self, *arguments):
            raise OSError

    pipe = Pipe()
    with zipfile.ZipFile(pipe, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = b"Made by hand." * 100
        entry = zipfile.ZipInfo("long/" * 150 + "a.png")
        archive.writestr(entry, png(0))
        archive.writestr("b.png", png(1))
    ARCHIVE.write_bytes(b"#!/bin/sh\n" * 9 + pipe.getvalue())
    with open(ARCHIVE, "rb") as file, zipfile.ZipFile(ARCHIVE) as archive:
        theirs = [(i.filename, i.header_offset, i.compress_size, i.file_size, i.CRC) for i in archive.infolist()]
        assert [entry[:5] for entry in entries(file)] == theirs
    assert [content for content, _ in contents(zipped().train)] == [png(1), png(0)]


@pytest.mark.parametrize(
    ("raw", "encoding", "extra", "expected"),
    [
        ("café".encode(), None, False, "café"),
        ("café".encode("cp437"), None, False, "café"),
        ("猫猫".encode("gbk"), "gbk", False, "猫猫"),
        (b"caf_", None, True, "café"),
    ],
)
def test_names_without_the_utf8_flag(raw, encoding, extra, expected):
    stand_in = "Q" * len(raw)
    entry = zipfile.ZipInfo(f"{stand_in}/1.png")
    if extra:
        field = struct.pack("<BI", 1, zlib.crc32(raw + b"/1.png")) + f"{expected}/1.png".encode()
        entry.extra = struct.pack("<HH", 0x7075, len(field)) + field
    write_zip(ARCHIVE, {entry: png(0), "ant/1.png": png(1)})
    ARCHIVE.write_bytes(ARCHIVE.read_bytes().replace(f"{stand_in}/".encode(), raw + b"/"))
    assert zipped(encoding=encoding).train.classes == ["ant", expected]


def test_odd_paths_links_and_replaced_members():
    link = zipfile.ZipInfo("b/link.png")
    link.external_attr = 0o120777 << 16
    write_zip(ARCHIVE, {"a\\1.png": png(0), "../../b/2.png": png(1), "/b/3.png": png(2), link: b"2.png"})
    with warnings.catch_warnings(), zipfile.ZipFile(ARCHIVE, "a") as archive:
        warnings.simplefilter("ignore")
        archive.writestr("/b/3.png", png(3))
    splits = zipped()
    assert contents(splits.train) == [(png(0), "a"), (png(1), "b"), (png(3), "b")]
    assert "1 symbolic links" in splits.warnings[0]


@pytest.mark.parametrize(
    ("folders", "keys", "train", "val"),
    [
        ("s/train/a s/train/b s/valid/b s/test", {}, "s/train/a:a s/train/b:b", "s/valid/b:b"),
        ("train/a train/b val/a test/b", {"val_split": "test"}, "train/a:a train/b:b", "test/b:b"),
        ("seg_train/x/a seg_train/x/b seg_test/x/a seg_pred", {}, "seg_train/x/a:a seg_train/x/b:b", "seg_test/x/a:a"),
        ("train2017 val2017", {}, "train2017:None", "val2017:None"),
        ("train train_masks test", {}, "train:None", "test:None"),
        ("bus car ship test_tube train", {}, "bus:bus car:car ship:ship test_tube:test_tube train:train", None),
        (
            "x/y/day/a x/y/day/b x/night/a",
            {"split": "y/day", "val_split": "night"},
            "x/y/day/a:a x/y/day/b:b",
            "x/night/a:a",
        ),
    ],
)
def test_splits_and_classes_inside(folders, keys, train, val):
    write_zip(ARCHIVE, [f"{folder}/1.png" for folder in folders.split()])
    splits = zipped(**keys)
    for source, expected in ((splits.train, train), (splits.val, val)):
        found = listed(source)
        assert (found and " ".join(f"{path.removesuffix('/1.png')}:{name}" for path, name in found.items())) == expected


def test_splits_that_are_not_clear_must_be_named():
    write_zip(ARCHIVE, ["train2014/1.png", "train2017/1.png", "val2017/1.png"])
    with pytest.raises(UserError, match=r"data\.split=train2014 or data\.split=train2017"):
        zipped()
    with pytest.raises(UserError, match="Did you mean train2017"):
        zipped(split="train17")
    assert list(listed(zipped(split="train2017").train)) == ["train2017/1.png"]


def test_several_archives_are_splits_classes_or_parts():
    write_zip("splits/train.zip", ["train/a/1.png", "train/b/1.png"])
    write_zip("splits/val.zip", ["val/b/1.png"])
    splits = zipped("splits")
    assert listed(splits.train) == {"train/a/1.png": "a", "train/b/1.png": "b"}
    assert (
        listed(splits.val) == listed(zipped("splits/train.zip", val_path="splits/val.zip").val) == {"val/b/1.png": "b"}
    )
    for folder, names, classes in (("classes", ["ant", "bee"], ["ant", "bee"]), ("parts", ["part_1", "part_2"], [])):
        for name in names:
            write_zip(f"{folder}/{name}.zip", ["images/1.png"])
        source = zipped(f"{folder}/*.zip").train
        assert len(source) == 2 and source.classes == classes


def test_a_large_stored_scene_is_read_in_parts():
    values = np.random.default_rng(0).integers(0, 4000, (1100, 1000, 2), np.uint16)
    tifffile.imwrite("scene.tif", values, tile=(256, 256), photometric="minisblack", planarconfig="contig")
    write_zip(ARCHIVE, {"scene.tif": Path("scene.tif").read_bytes()}, zipfile.ZIP_STORED)
    assert np.array_equal(zipped().train.open(0).values((700, 30, 9, 8)), values[700:709, 30:38])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_damaged_member_is_unreadable_and_the_others_are_not(compression):
    write_zip(ARCHIVE, {"a.png": png(0), "b.png": png(1)}, compression)
    content = bytearray(ARCHIVE.read_bytes())
    content[200] ^= 1
    ARCHIVE.write_bytes(content)
    source = zipped().train
    with pytest.raises(UnreadableImage, match="damaged"):
        source.open(0)
    assert source.content(1) == png(1)


def test_archives_that_cannot_be_read_are_refused_by_name():
    def refused(complaint):
        with pytest.raises(UserError, match=rf"(?s)data\.zip.*{complaint}"):
            zipped()

    refused("does not exist")
    write_zip(ARCHIVE, ["a.png"])
    whole = ARCHIVE.read_bytes()
    with_entry_changed(8, b"\1")
    refused("password for 'a.png'")
    for cut in (b"", whole[:-30]):
        ARCHIVE.write_bytes(cut)
        refused("cut short")
    write_zip(ARCHIVE, ["a.png"], zipfile.ZIP_BZIP2)
    refused("bzip2")
    write_zip(ARCHIVE, {"train.zip": whole})
    refused("holds other archives")


def test_bombs_are_refused_or_not_unpacked(monkeypatch):
    write_zip(ARCHIVE, {"a.png": png(0), "b.png": png(1) + bytes(2**22)})
    whole = ARCHIVE.read_bytes()
    with_entry_changed(24, struct.pack("<I", 2**31))
    with pytest.raises(UserError, match="to 2,048 MiB, and the limit for a compressed image is 512 MiB"):
        zipped()
    with_entry_changed(24, struct.pack("<I", 900))
    with pytest.raises(UnreadableImage, match="checksum"):
        zipped().train.open(1)
    with zipfile.ZipFile(ARCHIVE, "w") as archive:
        archive.writestr("a.png", png(0) * 9)
        archive.filelist *= 3
    with pytest.raises(UserError, match="share their bytes"):
        zipped()
    ARCHIVE.write_bytes(whole)
    monkeypatch.setattr(zip_contents, "LARGEST_DEFLATED", 2**22 + len(png(1)))
    with pytest.raises(UserError, match="times its size, and the limit is 200 times"):
        zipped()


def test_a_damaged_directory_raises_only_value_error(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    write_zip(ARCHIVE, ["a.png", "b.png"])
    whole = ARCHIVE.read_bytes()
    draws = np.random.default_rng(0)
    refusals = 0
    for _ in range(500):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[draws.integers(whole.index(b"PK\1\2"), len(whole), 3)] = draws.integers(0, 256, 3)
        try:
            found = list(entries(io.BytesIO(damaged.tobytes())))
        except ValueError:
            refusals += 1
            continue
        assert all(0 <= entry.offset <= entry.offset + entry.stored <= len(whole) for entry in found)
    assert refusals > 100


def test_masks_are_not_taken_for_images_in_silence():
    write_zip(ARCHIVE, [f"set/{kind}/{split}/1.png" for kind in ("images", "masks") for split in ("train", "val")])
    assert any("data.exclude=masks" in warning for warning in zipped().warnings)
    splits = zipped(exclude="masks")
    assert listed(splits.train) == {"set/images/train/1.png": None}
    assert listed(splits.val) == {"set/images/val/1.png": None}
    for name in ("images", "masks"):
        write_zip(f"two/{name}.zip", ["1.png"])
    assert any("data.exclude=masks" in warning for warning in zipped("two").warnings)
    assert len(zipped("two", exclude="masks").train) == 1


@pytest.mark.parametrize(
    ("other", "warns"), [("tiny/val/val_annotations.txt", True), ("tiny/words.txt", False), ("tiny/train/a.txt", False)]
)
def test_a_table_of_the_validation_labels_is_pointed_out(other, warns):
    names = ["tiny/train/ant/images/0.png", "tiny/train/bee/images/1.png", "tiny/val/images/2.png"]
    write_zip(ARCHIVE, {name: png(seed) for seed, name in enumerate(names)} | {other: b"2.png\tant\n"})
    assert any("unpack the archive" in warning for warning in zipped().warnings) == warns
