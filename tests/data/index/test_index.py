import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from sslrun.checkpoint.manifest import read_manifest, write_manifest
from sslrun.data import locate
from sslrun.data.config import DataConfig
from sslrun.data.index import cache
from sslrun.data.index.index import Index, Names
from sslrun.data.index.layout import index_by_top_folder
from sslrun.data.splits import open_splits
from sslrun.errors import UserError
from sslrun.run_folder import RunFolder, index_name
from sslrun.runtime import comm
from tests.support.commands import TINY, Command, checkpoints, difference, refused, train
from tests.support.images import write_classes, write_image
from tests.support.ranks import on_ranks
from tests.support.tars import write_tar


@pytest.mark.parametrize("count", [1, 127, 128, 129, 1000])
def test_an_index_reads_back(count):
    rng = random.Random(count)
    names = ["".join(rng.choices("ab/\n猫\udcff ", k=rng.randrange(1, 30))) for _ in range(count)]
    classes = [f"\udcff{number}" for number in range(count)]
    index = Index.from_bytes(Index(Names.of(names), np.arange(count) - 1, classes).to_bytes())
    assert list(index.names) == names and index.classes == classes
    assert all(index.names[i] == names[i] and index.labels[i] == i - 1 for i in rng.sample(range(count), count))


def test_imagenets_names_take_under_eight_bytes_each():
    rng = random.Random(0)
    names = sorted(f"n0{c}/n0{c}_{rng.randrange(30_000)}.JPEG" for c in range(1440764, 1440774) for _ in range(1300))
    assert len(index_by_top_folder(names, 2).to_bytes()) < 8 * len(names)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Caches any index, and lists each time that one is built."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MIN_IMAGES", 0)
    monkeypatch.setattr(cache, "SETTLED_S", -1)
    calls = []
    for name in ("index_folder", "index_list", "index_shards"):
        build = getattr(locate, name)
        monkeypatch.setattr(locate, name, lambda *a, build=build: (calls.append(a), build(*a))[1])
    return calls


@pytest.mark.parametrize("kind", ["folder", "filelist", "shards"])
def test_the_cache_serves_until_the_source_changes(kind, builds):
    def add(count):
        write_image(Path(f"data/deep/er/{count}.png"))
        Path("data/list.txt").write_text("".join(f"deep/er/{n + 1}.png\n" for n in range(count)))
        write_tar(f"data/{count}.tar", {"a.png": b""})
        os.utime("data/deep/er", (count, count))  # Faster than the clock's tick.

    config = DataConfig(kind, "data/list.txt" if kind == "filelist" else "data")
    for count in (1, 2):
        add(count)
        assert [len(open_splits(config).train) for _ in range(3)] == [count] * 3 and len(builds) == count
    for entry in Path("cache/sslrun/index").iterdir():
        entry.write_bytes(entry.read_bytes()[:-50])
    assert len(open_splits(config).train) == 2 and len(builds) == 3
    config.cache_index = False
    assert len(open_splits(config).train) == 2 and len(builds) == 4


def test_a_folder_that_is_still_changing_is_not_cached_and_a_cache_need_not_be_writable(builds, monkeypatch):
    write_image(Path("data/a.png"))
    monkeypatch.setattr(cache, "SETTLED_S", 3600)
    open_splits(DataConfig("folder", "data"))
    assert not Path("cache").exists()
    monkeypatch.setattr(cache, "SETTLED_S", -1)
    Path("cache").touch()
    assert len(open_splits(DataConfig("folder", "data")).train) == 1


def test_one_rank_builds_the_index_and_all_get_it_or_its_refusal(builds):
    write_classes(Path("data"), 9, seed=0)

    def work():
        with pytest.raises(UserError, match="does not exist"):
            open_splits(DataConfig("folder", "nowhere"))
        source = open_splits(DataConfig("folder", "data", cache_index=False)).train
        return comm.rank(), len(builds), source.name(8)

    assert on_ranks(2, work) == [(0, 2, "data/cat/008.png"), (1, 0, "data/cat/008.png")]


def source_of(kind):
    """Writes 30 images below first/. Returns the source's path within it."""
    write_classes(Path("first/images"), 30, seed=0)
    files = {str(path.relative_to("first")): path.read_bytes() for path in sorted(Path("first").glob("*/*/*"))}
    Path("first/list.csv").write_text("".join(f"{name},{name[7:10]}\n" for name in files))
    Path("first/catalog.json").write_text(json.dumps({"mine": {"train": ["list.csv", "<unused>"]}}))
    write_tar("first/shards/1.tar", files)
    if kind == "packed":
        Command("pack", "data=folder", "data.path=first/images", "out=first/packed").wait()
    return {"folder": "images", "filelist": "list.csv", "catalog": "catalog.json"}.get(kind, kind)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    root = tmp_path_factory.mktemp("unbroken")
    write_classes(root / "images", 30, seed=0)
    train("data=folder", f"data.path={root / 'images'}", *TINY, "train.steps=4", f"run.dir={root / 'run'}")
    return root / "run"


@pytest.mark.parametrize("kind", ["filelist", "catalog", "shards", "packed"])
def test_every_source_trains_as_the_folder_does_and_resumes_exactly_after_moving_and_growing(kind, unbroken):
    path = source_of(kind)
    common = [f"data={kind}", *TINY, "train.steps=4", "run.dir=run", "data.cache_mb=0"]
    train(*common, f"data.path=first/{path}", "train.stop_at=1", "data.workers=2")
    shutil.move("first", "moved")
    write_image(Path("moved/images/cat/new.png"))
    Path("moved/list.csv").write_text("images/cat/new.png,cat\n" + Path("moved/list.csv").read_text())
    write_tar("moved/shards/0.tar", {"images/cat/new.png": Path("moved/images/cat/002.png").read_bytes()})
    output = train(*common, f"data.path=moved/{path}")
    assert ("now holds 31 images. The run keeps to its own 30" in output) == (kind != "packed")
    assert difference("run", unbroken) == 0


def test_other_images_behind_the_same_list_are_noticed():
    common = ["data=filelist", f"data.path=first/{source_of('filelist')}", *TINY, "train.steps=4", "run.dir=run"]
    train(*common, "train.stop_at=1")
    write_classes(Path("first/images"), 30, seed=1)
    assert "training images are not the same" in refused(*common)


def test_a_run_of_an_earlier_release_keeps_reading_each_row_and_each_cell_as_one():
    source_of("filelist")
    rows = Path("first/list.csv").read_text().splitlines()
    Path("first/list.csv").write_text("".join(f"{row}\n{row}|more\n" for row in rows))
    common = ["data=filelist", "data.path=first/list.csv", *TINY, "train.steps=2", "run.dir=run"]
    train(*common, "train.stop_at=1", "data.repeated_rows=keep", "data.label_separator=none")
    manifest = read_manifest(checkpoint := checkpoints("run")[-1])
    del manifest["config"]["data"]["repeated_rows"], manifest["config"]["data"]["label_separator"]
    del manifest["config"]["train"]["defaults"]
    write_manifest(checkpoint, manifest)
    output = train(*common)
    assert "60 images in 6 classes" in output and "now holds" not in output


def test_a_run_continues_from_a_plain_list_of_paths_as_the_first_release_stored_it(unbroken):
    common = ["data=folder", f"data.path=first/{source_of('folder')}", *TINY, "train.steps=4", "run.dir=run"]
    train(*common, "train.stop_at=2")
    listing = b"".join(bytes(path.relative_to("first/images")) + b"\0" for path in sorted(Path().glob("*/images/*/*")))
    (stored,) = Path("run/index").iterdir()
    manifest = read_manifest(checkpoint := checkpoints("run")[-1])
    manifest["data"]["index"] = index_name(listing)
    write_manifest(checkpoint, manifest)
    stored.unlink()
    RunFolder("run").store_index(listing)
    write_image(Path("first/images/ant/!.png"))
    train(*common)
    assert difference("run", unbroken) == 0
