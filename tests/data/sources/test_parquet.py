"""Parquet files that pyarrow wrote, against the bytes and labels that went into them."""

import io
import random
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sslrun.data.source import UnreadableImage
from sslrun.data.sources.parquet import pages, snappy_blocks
from sslrun.data.sources.parquet.spans import Codec, unpack
from sslrun.errors import UserError
from tests.support.archives import IMAGE, class_label, opened, png, write_parquet
from tests.support.tars import contents

IMAGES = [png(seed) for seed in range(6)]
HUB_FILES = Path(__file__).parent / "written_by_datasets"


def parquet(path="data.parquet", **keys):
    return opened("parquet", path, **keys)


def classes_of(source):
    return [name for _, name in contents(source)]


def values(seed, count=60):
    """Noise, text that compresses well, and repeats, from one byte to several of Snappy's blocks."""
    draws = random.Random(seed)
    made = []
    for _ in range(count):
        size = draws.choice([1, 3, 700, 9000, 65_532, 140_000])
        pattern = draws.randbytes(draws.choice([size, size, 40]))
        made.append(
            draws.choice(made) if made and draws.random() < 0.2 else (pattern * (size // len(pattern) + 1))[:size]
        )
    return made


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "brotli", "lz4"])
@pytest.mark.parametrize(
    "options",
    [
        {"row_group_size": 25},
        {"use_dictionary": False, "data_page_version": "2.0", "write_batch_size": 7, "write_page_checksum": True},
        {"dictionary_pagesize_limit": 100_000, "data_page_size": 50_000, "write_batch_size": 3},
        {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}},
    ],
)
def test_every_value_is_found_in_any_order(compression, options):
    written = values(f"{compression}{options}", 40)
    rows = [*written[:9], None, {"bytes": None, "path": "gone.png"}, b"", *written[9:]]
    level = {"compression_level": 1} if compression in ("gzip", "brotli") else {}
    write_parquet("data.parquet", rows, compression=compression, **level, **options)
    splits = parquet()
    order = random.Random(0).sample(range(len(written)), len(written))
    assert [splits.train.content(index) for index in order] == [written[index] for index in order]
    assert len(splits.train) == len(written) and "passed over 3 rows" in splits.warnings[0]


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_an_image_of_a_large_row_group_is_read_without_the_others_or_else_with_a_warning(compression):
    draws = random.Random(0)
    write_parquet(
        "data.parquet",
        [draws.randbytes(50_000) for _ in range(120)],
        compression=compression,
        data_page_size=2**26,
        dictionary_pagesize_limit=2**26,
    )
    splits = parquet()
    is_costly = splits.train.index.members["stored"].max() > 2 * snappy_blocks.BLOCK + 1000
    assert is_costly == (compression == "zstd") == any("sslrun pack" in warning for warning in splits.warnings)


@pytest.mark.parametrize("seed", range(5))
def test_snappys_blocks_unpack_alone_to_what_went_in(seed):
    whole = b"".join(values(seed, 12))
    stream = pa.compress(whole, "snappy", asbytes=True)
    starts = snappy_blocks.block_starts(stream)
    blocks = [whole[start : start + 2**16] for start in range(0, len(whole), 2**16)]
    for block, start, end in zip(blocks, starts[:-1], starts[1:], strict=True):
        assert unpack(Codec.SNAPPY_BLOCKS, stream[start:end], len(block)) == block
    assert snappy_blocks.block_starts(stream[:-1]) is None


def test_files_that_the_library_datasets_wrote():
    splits = parquet(HUB_FILES, label_column="label")
    assert classes_of(splits.train) == ["cat", "ant", "bee", "cat"] and classes_of(splits.val) == ["bee", None]
    assert splits.train.classes == ["cat", "ant", "bee"] and splits.train.open(3).shape == (4, 9)
    tags = parquet(HUB_FILES, label_column="tags").train
    assert tags.classes == ["small", "wild"] and tags.label_sets.tolist() == [[0, 0], [1, 1], [1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("cells", "feature", "expected"),
    [
        ([2, 0, -1, None], class_label("b", "crane", "a"), ["a", "b", None, None]),
        ([0, 1, 1, 0], class_label("crane", "crane"), ["crane (0)", "crane (1)", "crane (1)", "crane (0)"]),
        ([7, 300, 7, -1], None, ["7", "300", "7", None]),
        ([1.0, 0.0, float("nan"), None], None, ["1", "0", None, None]),
        (pa.array(["b", "a", "", "b"]).dictionary_encode(), None, ["b", "a", None, "b"]),
        ([[1, 0], [0, 1], [0, 1], [1, 0]], None, ["0", "1", "1", "0"]),
    ],
)
def test_one_label_an_image(cells, feature, expected):
    write_parquet("data.parquet", IMAGES[:4], {"id": range(4), "label": cells}, {"label": feature})
    assert classes_of(parquet().train) == expected
    assert parquet(label_column="none").train.classes == []


@pytest.mark.parametrize(
    ("cells", "feature"),
    [
        ([[0, 2], [], [1]], {"feature": class_label("0", "1", "2"), "_type": "Sequence"}),
        ([[0, 2], None, [1]], [class_label("0", "1", "2")]),
        ([["2", "0"], [], ["1"]], None),
        ([[1, 0, 1], [0, 0, 0], [0, 1, 0]], None),
    ],
)
def test_several_labels_an_image(cells, feature):
    write_parquet("data.parquet", IMAGES[:3], {"labels": cells}, {"labels": feature})
    source = parquet().train
    assert source.classes == ["0", "1", "2"] and source.label_sets.tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def test_columns_that_are_not_clear_must_be_named():
    features = {"fine_label": class_label("a", "b"), "coarse_label": class_label("c", "d")}
    masks = pa.array([{"bytes": image} for image in IMAGES[2:4]], IMAGE)
    write_parquet("data.parquet", IMAGES[:2], {"fine_label": [0, 1], "coarse_label": [1, 0], "mask": masks}, features)
    with pytest.raises(UserError, match=r"data\.label_column=fine_label, data\.label_column=coarse_label"):
        parquet()
    assert contents(parquet(label_column="2").train) == [(IMAGES[0], "a"), (IMAGES[1], "b")]
    assert contents(parquet(label_column="coarse_label", image_column="mask").train)[0] == (IMAGES[2], "d")
    with pytest.raises(UserError, match="Did you mean fine_label"):
        parquet(label_column="fine")
    pq.write_table(pa.table({"left": IMAGES[:2], "right": pa.array(IMAGES[2:4], pa.large_binary())}), "data.parquet")
    with pytest.raises(UserError, match=r"data\.image_column=left or data\.image_column=right"):
        parquet()
    assert parquet(image_column="right").train.content(1) == IMAGES[3]


@pytest.mark.parametrize(
    ("files", "keys", "train", "val"),
    [
        ("data/test-00000-of-00001 data/train-00000-of-00002 data/train-00001-of-00002", {}, [1, 2], [0]),
        ("test-00000-of-00001 train-00000-of-00001-ab12 validation-00000-of-00001", {}, [1], [2]),
        ("test-00000-of-00001 train-00000-of-00001 validation-00000-of-00001", {"val_split": "test"}, [1], [0]),
        ("train-00000-of-00001 train_extra-00000-of-00001", {}, [0], None),
        ("train-00000-of-00001 train_extra-00000-of-00001", {"split": "train_extra"}, [1], None),
        ("default/train/0000 default/train/0001 default/validation/0000", {}, [0, 1], [2]),
        ("day/0000 night/0000", {"split": "night", "val_split": "day"}, [1], [0]),
        ("00000 more/00001", {}, [0, 1], None),
        ("test", {}, [0], None),
    ],
)
def test_splits_follow_the_files_names(files, keys, train, val):
    for image, name in zip(IMAGES, files.split(), strict=False):
        write_parquet(f"set/{name}.parquet", [image])
    splits = parquet("set", **keys)
    assert [IMAGES.index(content) for content, _ in contents(splits.train)] == train
    assert (splits.val and [IMAGES.index(content) for content, _ in contents(splits.val)]) == val


def test_subsets_and_unknown_splits_are_refused_with_the_keys_to_type():
    for name in ("160px/train", "320px/train", "320px/validation"):
        write_parquet(f"set/{name}-00000-of-00001.parquet", IMAGES)
    with pytest.raises(UserError, match=r"2 subsets.*\n  data\.path=.*set/160px\n  data\.path=.*set/320px"):
        parquet("set")
    with pytest.raises(UserError, match="The options are: train, val"):
        parquet("set/320px", val_split="test")
    assert parquet("set/320px/train-*").val is None


def test_rows_with_only_paths_name_loose_files():
    for number in range(2):
        Path(f"{number}.png").write_bytes(IMAGES[number])
    write_parquet("data.parquet", [{"path": "1.png"}, {"path": str(Path("0.png").absolute())}], {"label": ["a", "b"]})
    assert contents(parquet().train) == [(IMAGES[1], "a"), (IMAGES[0], "b")]


def test_faulty_files_are_refused_by_name(monkeypatch):
    def refused(complaint):
        with pytest.raises(UserError, match=rf"(?s)data\.parquet.*{complaint}"):
            parquet()

    file = Path("data.parquet")
    write_parquet(file, IMAGES)
    whole = file.read_bytes()
    for damaged in (b"", whole[:-20], whole[:4] + bytes(30) + whole[34:]):
        file.write_bytes(damaged)
        refused("cannot be read as Parquet")
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("git lfs pull")
    pq.write_table(pa.table({"url": ["https://example.org/a.jpg"]}), file)
    refused("no column with the bytes")
    write_parquet(file, IMAGES[:1], {"label": [2]}, {"label": class_label("a", "b")})
    refused("the label 2, but names only 2")
    write_parquet(file, IMAGES, use_dictionary=False, column_encoding={"image.bytes": "DELTA_BYTE_ARRAY"})
    refused("DELTA_BYTE_ARRAY")
    write_parquet(file, [bytes(2**22)], compression="zstd")
    monkeypatch.setattr(pages, "LARGEST_PAGE", 2**21)
    refused("a page has 4 MiB, and the limit is 2 MiB")


def test_damaged_page_headers_raise_only_value_error():
    write_parquet("data.parquet", IMAGES, use_dictionary=False, data_page_version="2.0")
    whole = Path("data.parquet").read_bytes()
    length = pq.read_metadata("data.parquet").row_group(0).column(0).total_compressed_size
    draws = np.random.default_rng(0)
    refusals = 0
    for _ in range(300):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[draws.integers(4, 40, 2)] = draws.integers(0, 256, 2)
        try:
            found = list(pages.pages_with_values(io.BytesIO(damaged.tobytes()), 4, length))
        except ValueError:
            refusals += 1
            continue
        assert all(4 < page.offset <= page.offset + page.stored <= 4 + length for page in found)
    assert refusals > 100


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_a_file_that_changes_after_it_was_indexed_never_gives_another_image(compression):
    write_parquet("data.parquet", IMAGES, compression=compression)
    source = parquet().train
    write_parquet("data.parquet", IMAGES[::-1], compression=compression)
    fresh = type(source)(source.root, source.index)
    with pytest.raises(UnreadableImage):
        fresh.open(0)


def test_without_pyarrow_the_message_names_the_extra(monkeypatch):
    write_parquet("data.parquet", IMAGES)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UserError, match=re.escape("pip install 'sslrun[parquet]'")):
        parquet()


def test_an_image_in_several_rows_counts_once_with_all_its_labels():
    rows = [(0, "a.png"), (1, "a.png"), (0, "a.png"), (0, None), (0, None)]
    cells = [{"bytes": IMAGES[image], "path": path} for image, path in rows]
    write_parquet("data.parquet", cells, {"label": ["x", "x|y", "y", "x", "y"]}, row_group_size=2)
    splits = parquet()
    assert [IMAGES.index(content) for content, _ in contents(splits.train)] == [0, 1, 0, 0]
    assert splits.train.label_sets.tolist() == [[1, 1], [1, 1], [1, 0], [0, 1]]
    assert "5 rows name 4 images" in splits.warnings[0] and len(parquet(repeated_rows="keep").train) == 5


def test_a_column_of_splits_gets_the_keys_to_type():
    write_parquet("data.parquet", IMAGES[:4], {"split": ["train", "valid", "train", "test"]}, use_dictionary=False)
    assert parquet().warnings[0].endswith("type: data.split=train data.val_split=valid")
    splits = parquet(split="train", val_split="val")
    assert contents(splits.train) == [(IMAGES[0], None), (IMAGES[2], None)] and splits.warnings == []
    assert contents(splits.val) == [(IMAGES[1], None)]
    with pytest.raises(UserError, match="The options are: train, valid, test"):
        parquet(split="all")
