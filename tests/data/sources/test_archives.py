"""Parquet files and zip archives in the commands, beside the folder that they were made from."""

import itertools
import os
import pickle
import shutil
from pathlib import Path

import pytest

from sslrun.commands.pack.write import write_pack
from sslrun.data import locate
from sslrun.data.config import DataConfig, PackConfig
from sslrun.data.index import cache
from tests.support.archives import files_in, folder_as_parquet, opened, write_zip
from tests.support.commands import TINY, difference, train
from tests.support.images import write_classes
from tests.support.tars import contents

WHOLE = {"parquet": "hub", "zip": "all.zip"}
TRAIN = {"folder": "set/train", "parquet": "hub/data/train-*", "zip": "train.zip"}
VAL = {"folder": "set/val", "parquet": "hub", "zip": "all.zip"}


def write_archives():
    for split, name in (("train", "train"), ("val", "validation")):
        folder_as_parquet(f"set/{split}", f"hub/data/{name}-00000-of-00001.parquet", row_group_size=10)
    Path("hub/README.md").write_text("A data set.")
    write_zip("all.zip", files_in("set"))
    write_zip("train.zip", files_in("set/train"))


@pytest.fixture(autouse=True)
def _sets():
    write_classes(Path("set/train"), 27, seed=0)
    write_classes(Path("set/val"), 9, seed=1)
    write_archives()


def test_any_two_kinds_serve_together_and_their_overlap_is_found(monkeypatch):
    monkeypatch.setattr("sslrun.data.overlap.by_pixels._MOST_VALUES_OF_FILES", 0)
    expected = contents(opened("folder", "set/train").train), contents(opened("folder", "set/val").train)
    shutil.copy("set/val/bee/004.png", "set/train/ant/copy.png")
    write_archives()
    for kind, other in itertools.product(TRAIN, VAL):
        splits = opened(kind, TRAIN[kind], VAL[other])
        assert (contents(splits.train), contents(splits.val)) == expected, (kind, other)


@pytest.mark.parametrize("kind", WHOLE)
def test_a_pack_and_a_spawned_process_get_the_same_images(kind):
    splits = opened(kind, WHOLE[kind])
    write_pack(DataConfig(kind, os.path.abspath(WHOLE[kind]), workers=0), PackConfig(), Path("pack").absolute())
    packed = opened("packed", "pack")
    assert contents(packed.train) == contents(splits.train) and contents(packed.val) == contents(splits.val)
    assert contents(pickle.loads(pickle.dumps(splits.train))) == contents(splits.train)


def test_a_run_that_is_stopped_and_moved_ends_as_the_folders_run_does():
    keys = [*TINY, "train.steps=4", "eval.every_steps=0", "data.cache_mb=0"]
    train("data=folder", "data.path=set/train", *keys, "data.workers=0", "run.dir=folder")
    for kind, path in WHOLE.items():
        train(f"data={kind}", f"data.path={path}", *keys, "data.workers=2", f"run.dir={kind}", "train.stop_at=1")
        Path("moved").mkdir(exist_ok=True)
        shutil.move(path, "moved")
        output = train(f"data={kind}", f"data.path=moved/{path}", *keys, "data.workers=0", f"run.dir={kind}")
        assert "Continuing from step 1" in output and "9 for validation" in output
        assert difference("folder", kind) == 0


@pytest.mark.parametrize("kind", WHOLE)
def test_the_index_of_few_images_in_large_files_is_cached_until_they_change(kind, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    monkeypatch.setattr(cache, "MIN_BYTES", 1000)
    monkeypatch.setattr(cache, "SETTLED_S", -1)
    builds = []
    build = locate._INDEXERS_OF_SPLITS[kind]
    monkeypatch.setitem(locate._INDEXERS_OF_SPLITS, kind, lambda *arguments: builds.append(1) or build(*arguments))
    assert [len(opened(kind, WHOLE[kind]).train) for _ in range(2)] == [27, 27] and len(builds) == 2
    os.remove("set/train/ant/000.png")
    write_archives()
    assert len(opened(kind, WHOLE[kind]).train) == 26
