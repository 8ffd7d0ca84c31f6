import os
import pickle
import random
import subprocess
import tarfile
from pathlib import Path

import pytest

from sslrun.data.config import DataConfig
from sslrun.data.index import indexed_source
from sslrun.data.source import UnreadableImage
from sslrun.data.splits import open_splits
from sslrun.errors import UserError
from tests.support.images import write_classes, write_image
from tests.support.tars import contents, shards, write_tar


def test_random_shards_read_back(monkeypatch):
    monkeypatch.setattr(indexed_source, "_OPEN_SHARDS", 2)
    for seed in range(30):
        rng, expected, names = random.Random(seed), [], []
        for shard in range(rng.randint(1, 4)):
            files = {}
            for sample in range(rng.randint(1, 6)):
                key = f"{rng.choice(['', './', 'a.b/', 'long' * 40 + '/', '猫 /'])}{sample}"
                name = f"{key}.{rng.choice(['jpg', 'PNG', 'left.webp'])}"
                content, label = rng.randbytes(rng.choice([0, 1, 511, 512, 513, 3000])), rng.randrange(5)
                labelled = rng.choice([(f"{key}.cls", b"%d\n" % label), (f"{key}.json", b'{"label": %d}' % label)])
                entries = [(name, content), labelled, (f"{key}.txt", b"a caption"), (f"._{sample}.jpg", b"Finder")]
                files.update(rng.sample(entries, 4))
                expected.append((content, str(label)))
                names.append(os.path.abspath(f"{seed}/part-{shard}.tar/{name}"))
            write_tar(f"{seed}/part-{shard}.tar", files, format=rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
        source = shards(str(seed)).train
        assert contents(source) == contents(pickle.loads(pickle.dumps(source))) == expected
        assert [source.name(index) for index in range(len(source))] == names


def test_a_cut_or_damaged_shard_is_refused_and_never_read_short():
    write_tar("whole.tar", {f"{n}.jpg": bytes([n + 1]) * 700 for n in range(5)})
    whole, rng = Path("whole.tar").read_bytes(), random.Random(0)
    end = 5 * 1536 + 512
    cut = [whole[:length] for length in [*range(0, end, 512), *rng.sample(range(end), 30)]]
    damaged = [whole[:start] + b"?" + whole[start + 1 :] for start in range(0, 5 * 1536, 1536)]
    for content in [*cut, *damaged, whole + whole]:
        Path("a.tar").write_bytes(content)
        with pytest.raises(UserError, match=r"a\.tar' is not a whole tar file"):
            shards("a.tar")


def test_a_tar_of_class_folders_equals_the_folder():
    write_classes(Path("my data/train"), 9, seed=0)
    os.link("my data/train/ant/000.png", "my data/train/bee/hard.png")
    Path("my data/train/cat/soft.png").symlink_to("../ant/003.png")
    subprocess.run(["tar", "cf", "all.tar", "my data"], check=True)
    folder = open_splits(DataConfig("folder", "my data/train")).train
    assert sorted(contents(shards("all.tar").train)) == sorted(contents(folder))


def test_patterns():
    for number in range(8, 12):
        write_tar(f"s/part-{number:03}.tar", {f"{number}/{n}.jpg": b"%d" % number for n in range(2)})
    for pattern, numbers in (("s/part-{009..010}.tar", [9, 10]), ("s/*1?.tar", [10, 11]), ("s", [8, 9, 10, 11])):
        assert contents(shards(pattern).train)[::2] == [(b"%d" % number, None) for number in numbers]
    with pytest.raises(UserError, match=r"part-012\.tar' does not exist"):
        shards("s/part-{008..999999999}.tar")


def test_what_cannot_be_used_is_named():
    write_tar("a.tar.gz", {"a.jpg": b"x"}, "w:gz")
    write_tar("text/a.tar", {"a.txt": b"x", "a.cr2": b"x"})
    write_tar("masks.tar", {"a.jpg": b"x", "a.seg.png": b"x", "a.cls": b"1"})
    for path, message in (("a.tar.gz", "is compressed"), ("text", "no images.\n.*1 .cr2"), ("b.tar", "not exist")):
        with pytest.raises(UserError, match=message):
            shards(path)
    assert "several images" in shards("masks.tar").warnings[0]


def test_a_shard_that_was_written_again_gives_no_wrong_image():
    write_tar("a.tar", {"a.jpg": b"first", "b.jpg": b"other"})
    source = shards("a.tar").train
    write_tar("a.tar", {"b.jpg": b"other", "a.jpg": b"first"})
    with pytest.raises(UnreadableImage, match="has changed since it was indexed"):
        source.content(0)


def test_images_without_an_extension_count_and_mixed_splits_get_a_warning():
    write_image(Path("a.png"))
    for split in ("train", "val"):
        write_tar(f"s/{split}-0.tar", {"scan": Path("a.png").read_bytes(), "README": b"text"})
    splits = shards("s")
    assert len(splits.train) == 2 and "several splits" in splits.warnings[0]
