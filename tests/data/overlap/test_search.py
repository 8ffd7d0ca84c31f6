"""Which training images are left out, against overlap that the test has planted."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from sslrun.api.open_datasets import open_datasets
from sslrun.commands.pack.write import write_pack
from sslrun.data.config import DataConfig, PackConfig
from sslrun.data.index import cache
from sslrun.data.overlap import by_bytes, by_origin, by_pixels, search
from sslrun.data.overlap.outcome import Overlap, recorded
from sslrun.data.sources.arrays import ArraySource
from sslrun.data.sources.demo import DemoSource
from sslrun.data.splits import open_splits
from tests.support.images import texture, write_classes, write_image
from tests.support.ranks import on_ranks
from tests.support.tars import contents, write_tar


@pytest.fixture
def sets():
    write_classes(Path("train"), 12, seed=0)
    write_classes(Path("val"), 6, seed=1)


@pytest.fixture
def without_pixels(monkeypatch):
    """As for a set that is too large to decode."""
    monkeypatch.setattr(by_pixels, "_MOST_VALUES", 0)
    monkeypatch.setattr(by_pixels, "_MOST_VALUES_OF_FILES", 0)


def opened(kind="folder", path="train", val="val", **keys):
    return open_splits(DataConfig(kind, os.path.abspath(path), os.path.abspath(val), size=16, **keys))


def left_out(splits, folder="train"):
    used = {os.path.relpath(splits.train.name(index), folder) for index in range(len(splits.train))}
    return sorted({str(path.relative_to(folder)) for path in Path(folder).glob("*/*")} - used)


def of_datasets(train, val):
    return open_splits(DataConfig("python", size=16), datasets=open_datasets(train, val, 0))


def test_separate_sets_lose_nothing_and_get_no_warning(sets):
    splits = opened()
    assert len(splits.train) == 12 and splits.overlap.warnings == [] and splits.overlap.caveat is None


def test_the_demos_two_sets_have_no_image_in_common():
    assert len(search.find_overlap(DemoSource("train"), DemoSource("val")).train.indices) == 0


@pytest.mark.parametrize("share", [os.link, shutil.copy, lambda old, new: os.symlink(f"../../{old}", new)])
def test_links_and_copies_are_found_under_any_name_and_label(sets, without_pixels, share):
    share("train/bee/004.png", "val/cat/other.png")
    share("val/ant/000.png", "train/ant/first.png")
    share("val/ant/000.png", "train/cat/second.png")
    splits = opened()
    assert left_out(splits) == ["ant/first.png", "bee/004.png", "cat/second.png"] and len(splits.val) == 7
    assert splits.overlap.counts() == {"left_out_of_training": 3, "validation_images_in_training": 0}
    (warning,) = splits.overlap.warnings
    assert "Left out 3 of the 14" in warning and "ant/first.png" in warning and "val/ant/000.png" in warning


def test_a_large_set_is_compared_by_path_and_among_equal_names(sets, without_pixels, monkeypatch):
    for module in (by_origin, by_bytes):
        monkeypatch.setattr(module, "MOST_FILES_VISITED", 5)
    shutil.copy("train/bee/007.png", "val/bee/007.png")
    os.symlink("../../train/cat/008.png", "val/cat/link.png")
    os.symlink("../../val/ant/003.png", "train/ant/link.png")
    visited = set()
    size = by_bytes._Files._size
    monkeypatch.setattr(by_bytes._Files, "_size", lambda self, i: visited.add(self._paths.listed(i)) or size(self, i))
    assert left_out(opened()) == ["ant/link.png", "bee/007.png", "cat/008.png"]
    assert os.path.abspath("train/bee/007.png") in visited and os.path.abspath("train/bee/010.png") not in visited


def test_other_spellings_of_a_path_are_found_without_reading(sets, without_pixels, monkeypatch):
    monkeypatch.setattr(by_bytes._Files, "content", lambda self, index: os.urandom(8))
    os.symlink("train/bee", "shortcut")
    rows = ["./train/ant/000.png", "val/../train/ant/003.png", "shortcut/001.png", f"{Path.cwd()}//train/cat/002.png"]
    Path("val.txt").write_text("\n".join(rows))
    assert left_out(opened(val="val.txt")) == ["ant/000.png", "ant/003.png", "bee/001.png", "cat/002.png"]


def test_a_validation_folder_inside_the_training_folder_gives_the_clean_layouts_splits(sets):
    clean = opened(fraction=0.5)
    expected = (contents(clean.train), contents(clean.val))
    shutil.move("val", "train/b_held_out")
    splits = opened(val="train/b_held_out", fraction=0.5)
    assert (contents(splits.train), contents(splits.val)) == expected and splits.train.classes == clean.train.classes


def test_one_set_for_both_is_kept_with_a_caveat(sets):
    shutil.copytree("train", "copy")
    for val in ("train", "copy"):
        splits = opened(val=val)
        assert len(splits.train) == 12 and splits.overlap.in_training == 12
        assert splits.overlap.caveat.startswith("These scores are on training images: all 12")
    assert "6 of the 12 validation images" in opened(val="train", fraction=0.5).overlap.caveat


def test_files_that_differ_in_one_value_or_only_below_8_bits_are_not_twins():
    values = np.zeros((96, 96), np.uint16)
    for name, corner in (("train/a", 1), ("train/b", 2), ("train/c", 3), ("val/a", 4), ("val/z", 2)):
        values[0, 0] = corner
        Path(name).parent.mkdir(exist_ok=True)
        tifffile.imwrite(f"{name}.tif", values)
    assert opened().overlap.left_out.tolist() == [1]


def test_a_small_set_is_compared_across_formats(sets):
    Image.open("train/cat/005.png").save("val/cat/again.bmp")
    assert left_out(opened()) == ["cat/005.png"]


def test_unreadable_files_are_no_twins_and_stop_nothing(sets):
    for split in ("train", "val"):
        Path(f"{split}/ant/empty.png").touch()
        os.symlink(f"{split}-gone.png", f"{split}/ant/broken.png")
        os.symlink("loop.png", f"{split}/ant/loop.png")
    assert opened().overlap.left_out.size == 0


def test_tar_files_are_compared_with_folders_and_with_each_other(sets, without_pixels):
    files = {f"{n}.png": path.read_bytes() for n, path in enumerate(sorted(Path("train").glob("*/*")))}
    write_tar("train.tar", files)
    write_tar("val.tar", {"x.png": files["5.png"], "y.png": Path("val/ant/000.png").read_bytes()})
    assert opened("shards", "train.tar", "val.tar").overlap.left_out.tolist() == [5]
    assert opened("folder", "train", "val.tar").overlap.left_out.tolist() == [5]
    assert opened("shards", "train.tar", "train/bee").overlap.left_out.tolist() == [4, 5, 6, 7]


def test_a_shrunk_pack_is_known_by_its_images_paths_unless_others_lie_there_now(sets):
    write_pack(DataConfig("folder", os.path.abspath("train"), workers=0), PackConfig(12), Path("pack").absolute())
    assert opened("packed", "pack", "train/bee").overlap.left_out.tolist() == [4, 5, 6, 7]
    write_classes(Path("train"), 12, seed=5)
    assert opened("packed", "pack", "train/bee").overlap.left_out.size == 0


@pytest.mark.parametrize("seed", range(5))
def test_arrays_agree_with_a_comparison_of_every_pair(seed):
    # So few different images that many are equal, and that many more share their middle row.
    draws = np.random.default_rng(seed)
    train, val = (draws.integers(0, 2, (count, 3, 2), np.uint8) for count in (60, 9))
    equal = (train[:, None] == val[None]).all(axis=(2, 3))
    matches = search.find_overlap(*(ArraySource("a", images, np.zeros(len(images)), ["a"]) for images in (train, val)))
    assert matches.train.indices.tolist() == np.flatnonzero(equal.any(axis=1)).tolist() != []
    assert matches.val.indices.tolist() == np.flatnonzero(equal.any(axis=0)).tolist()


def test_a_datasets_arrays_are_compared_with_files_and_with_another_dataset():
    arrays = [texture(20, 24, seed) for seed in range(8)]
    write_image(Path("val/a.png"), seed=3)
    config = DataConfig("python", val_path=os.path.abspath("val"), size=16)
    assert open_splits(config, datasets=open_datasets(arrays, None, 0)).overlap.left_out.tolist() == [3]
    assert of_datasets(arrays, [Image.fromarray(arrays[6])]).overlap.left_out.tolist() == [6]


def test_large_datasets_are_compared_by_where_their_items_come_from(sets, without_pixels):
    arrays = [texture(8, 8, seed) for seed in range(10)]
    train = ConcatDataset([Subset(arrays, [9, 8]), Subset(arrays, range(6))])
    assert of_datasets(train, Subset(arrays, [-2, 7, 0])).overlap.left_out.tolist() == [1, 2]
    assert of_datasets(arrays, list(arrays)).overlap.in_training == 10
    shrunk = ImageFolder("train", transforms.Resize(8))
    assert of_datasets(shrunk, Subset(ImageFolder("train"), [2, 11])).overlap.left_out.tolist() == [2, 11]


def test_all_ranks_leave_out_the_same_images(sets):
    shutil.copy("train/bee/004.png", "val/bee")
    assert on_ranks(2, lambda: opened().overlap.left_out.tolist()) == [[5], [5]]


def test_a_large_sets_result_is_cached_until_its_files_change(sets, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    monkeypatch.setattr(cache, "MIN_IMAGES", 5)
    searches = []
    real = search._search
    monkeypatch.setattr(search, "_search", lambda *sources: searches.append(1) or real(*sources))
    shutil.copy("train/bee/004.png", "val/bee/004.png")
    assert [left_out(opened()) for _ in range(2)] == [["bee/004.png"]] * 2 and len(searches) == 1
    (entry,) = Path("cache/sslrun/overlap").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert left_out(opened()) == left_out(opened(cache_index=False)) == ["bee/004.png"] and len(searches) == 3
    shutil.copy("train/cat/008.png", "val/bee/004.png")
    assert left_out(opened()) == ["cat/008.png"]


@pytest.mark.parametrize("count", [0, 1, 9, 50_000])
def test_a_checkpoints_record_gives_the_images_back_and_is_short(count):
    indices = sorted(random.Random(count).sample(range(1_281_167), count))
    record = Overlap(np.array(indices, np.int64)).record()
    assert recorded(record).tolist() == indices and len(record) < 100_000
