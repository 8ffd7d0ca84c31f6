import os
from pathlib import Path

import numpy as np
import pytest
from torchvision.datasets import ImageFolder

from sslrun.data.config import DataConfig
from sslrun.data.sampler import StepSampler
from sslrun.data.sources.demo import SUBSET_FILE
from sslrun.data.splits import open_splits
from sslrun.errors import UserError
from tests.support.images import write_classes, write_image


def splits_of(*names, val=()):
    for folder, files in (("train", names), ("val", val)):
        for name in files:
            write_image(Path(folder) / name)
    return open_splits(DataConfig("folder", "train", "val" if val else None, size=16))


def names_of(source):
    return [os.path.relpath(source.name(index), "train") for index in range(len(source))]


def test_class_folders_read_as_torchvision_reads_them():
    write_classes(Path("train"), 20, seed=0)
    ours, theirs = splits_of().train, ImageFolder("train")
    assert ours.classes == theirs.classes
    assert [(ours.name(index), ours.labels[index]) for index in range(len(ours))] == theirs.samples


@pytest.mark.parametrize("names", [["a.jpg", "b.png"], ["2019/jan/a.jpg", "2019/feb/b.jpg"]])
def test_flat_and_nested_folders_have_no_labels(names):
    source = splits_of(*names).train
    assert (names_of(source), source.classes, source.labels.tolist()) == (sorted(names), [], [-1, -1])


def test_a_folder_as_people_keep_it():
    wanted = ["a b/IMG 1.JPG", "a b/deep/x.Png", "stray.jpeg", "猫/new\nline.jpg", os.fsdecode(b"\xff/caf\xe9.jpg")]
    for name in [".hidden.jpg", "__MACOSX/a.jpg", "a b/._IMG 1.JPG", ".ipynb_checkpoints/a.png", *wanted]:
        write_image(Path("train") / name)
    Path("train/notes.txt").write_text("not an image")
    Path("train/a b/loop").symlink_to(Path("train").absolute())
    Path("train/above").symlink_to("..")
    write_image(Path("elsewhere/linked.png"))
    Path("train/猫/link").symlink_to(Path("elsewhere").absolute())
    source = splits_of().train
    assert names_of(source) == sorted([*wanted, "猫/link/linked.png"])
    assert source.labels.tolist() == [0, 0, -1, 1, 1, 2]
    assert all(source.open(index).shape == (20, 24) for index in range(len(source)))


def test_files_without_an_extension_count_by_content_and_other_image_formats_are_named():
    write_image(Path("train/a.jpg"))
    for name in ("scan", "scan.001", "a.jpg.bak", "b.NEF"):
        Path("train", name).write_bytes(Path("train/a.jpg").read_bytes())
    Path("train/LICENSE").write_text("BM is not a bitmap")
    os.mkfifo("train/pipe.jpg")
    splits = splits_of()
    assert names_of(splits.train) == ["a.jpg", "scan", "scan.001"] and "(1 .bak, 1 .nef)" in splits.warnings[0]


def test_the_order_is_that_of_the_whole_paths():
    names = ["a-b/1.png", "a.png", "a/1.png", "a/b.png", "a/b/1.png", "a/b0.png", "a0/1.png", "B/1.png"]
    assert names_of(splits_of(*names).train) == sorted(names)


@pytest.mark.parametrize("keys", [{"dataset": "cifar10"}, {"download": True}, {"root": "x"}, {"labels": "x.npy"}])
def test_another_sources_key_is_refused(keys):
    with pytest.raises(UserError, match="has no meaning with data=folder"):
        DataConfig("folder", "x", **keys).check()


def test_validation_classes_are_matched_by_name():
    splits = splits_of(
        "a/1.png", "b/1.png", "caf\u00e9/1.png", val=["b/1.png", "cafe\u0301/1.png", "new/1.png", "x.png"]
    )
    assert splits.val.labels.tolist() == [1, 2, -1, -1]
    assert "leave out 2 of 4" in splits.warnings[0] and "'new'" in splits.warnings[0]


def test_a_validation_folder_may_hold_a_single_class():
    assert splits_of("a/1.png", "b/1.png", val=["b/1.png", "b/2.png"]).val.labels.tolist() == [1, 1]


def test_likely_slips_get_a_warning():
    assert "look like splits" in splits_of("train/1.png", "test/1.png").warnings[0]
    assert "Try data.size=20" in open_splits(DataConfig("folder", "train")).warnings[1]


def test_the_demo_data():
    splits = open_splits(DataConfig())
    assert (len(splits.train), len(splits.val), splits.train.open(0).pixels().shape) == (10_000, 2_000, (28, 28, 3))
    assert splits.train.classes[splits.train.labels[0]] == "Ankle boot"
    assert SUBSET_FILE.stat().st_size < 6e6 and "Zalando" in SUBSET_FILE.with_name("LICENSE").read_text()


def test_an_epoch_shows_each_image_at_most_once_and_the_next_differs():
    sampler = StepSampler(images=50, batch_size=12, seed=3)
    first, second = (np.concatenate([sampler[step].indices for step in range(s, s + 4)]) for s in (0, 4))
    assert len(set(first)) == len(set(second)) == 48 and set(first) != set(second)
    assert StepSampler(50, 12, seed=4)[0].indices.tolist() != sampler[0].indices.tolist()


def test_ranks_share_out_one_global_batch_with_keys_by_epoch_and_index():
    whole = StepSampler(48, 12, seed=0)
    for rank in range(3):
        np.testing.assert_array_equal(StepSampler(48, 12, 0, rank, 3)[5], [part[rank::3] for part in whole[5]])
    keys = [dict(zip(*StepSampler(48, 48, seed=0)[epoch], strict=True)) for epoch in (0, 1)]
    assert all(keys[1][index] == key != keys[0][index] for index, key in zip(*whole[5], strict=True))
