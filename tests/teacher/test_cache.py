"""The teacher's cache: what it holds, that it changes nothing but the cost, and that it is never the wrong one."""

import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from sslrun.commands.train.assembly import assemble
from sslrun.commands.train.plan import make_plan
from sslrun.data.images.decode import EncodedImage
from sslrun.data.sampler import StepSampler
from sslrun.data.source import UnreadableImage
from sslrun.errors import UserError
from sslrun.runtime import comm
from sslrun.runtime.rank_sync import ignore_progress
from sslrun.teacher import cache, cache_reader, encoder
from sslrun.teacher.encoder import TeacherEncoder
from tests.support import simulated_cuda
from tests.support.commands import SMALL, Command, difference, metrics, refused, status_of, train
from tests.support.images import write_classes, write_image
from tests.support.methods import full, small
from tests.support.objects import config_of, precision_of
from tests.support.ranks import wait_for
from tests.support.teachers import TEACHER_MEAN, TEACHER_SIZE, TEACHER_STD, teacher_backbone, write_teacher

CURVES = ("train/loss", "val/loss", "val/knn_top1", "teacher/knn_top1")


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    """The 66 training images then take five files for each view, and the 23 for validation two."""
    for module in (cache, cache_reader, encoder):
        monkeypatch.setattr(module, "CHUNK_IMAGES", 16)


def cached(images, *overrides, vit=False):
    keys = ["teacher.cache_views=2", "teacher.cache_dir=cache", "train.steps=6", "train.precision=fp64"]
    return [*images, *SMALL, *small("distill", vit), *keys, *overrides]


def files():
    """Each file of the cache with its inode, which changes if it is written again."""
    return {path: path.stat().st_ino for path in Path("cache").glob("*/[0-9a-f]*-*")}


def opened(*overrides):
    """Build the cache in this process, and return the objects of the run."""
    plan = make_plan(config_of(*overrides, "run.dir=unused", "data.workers=0"), 1)
    return assemble(plan, precision_of(plan.config), cores=1)


def cached_features(assembly, count):
    return assembly.loaders[0].extras.whole_image_features(np.arange(count), ignore_progress)


def first_batch(assembly, images=12):
    loader = assembly.loaders[0]
    return next(loader.augmented(StepSampler(len(loader.source), images, 0), [0], replace=True))


def assert_same_run(folder, reference, tolerance):
    assert difference(folder, reference) <= tolerance
    for key in CURVES:
        assert metrics(reference, key)
        assert dict(metrics(folder, key)) == pytest.approx(dict(metrics(reference, key)), abs=tolerance, rel=0)


def test_view_0_is_the_teacher_on_the_whole_image(images):
    assembly = opened(*cached(images, "teacher.cache_views=1", "views.global_scale=[0.3,0.6]"))
    batch = first_batch(assembly)
    pixels = []
    for index in batch.indices:
        image = Image.open(Path(images[1].partition("=")[2], assembly.loaders[0].source.name(index)))
        pixels.append(np.array(image.resize((TEACHER_SIZE, TEACHER_SIZE), Image.Resampling.BILINEAR)))
    views = torch.tensor((np.stack(pixels) / 255 - TEACHER_MEAN) / TEACHER_STD).permute(0, 3, 1, 2)
    teacher = teacher_backbone().double()
    # Pillow rounds a few pixels otherwise than torch.
    torch.testing.assert_close(assembly.learner.method.teacher(batch).features, teacher(views), atol=0.02, rtol=0)
    patches = teacher.feature_maps(views)[-1].permute(0, 2, 3, 1)
    torch.testing.assert_close(batch.extras["teacher/0/patches"], patches, atol=0.05, rtol=0)
    assert (teacher(views) - teacher(views).roll(1, 0)).abs().amax(1).min() > 0.1, "the images must differ"


@pytest.mark.parametrize("views", [1, 6])
def test_cached_patches_lie_where_the_student_sees_them_whatever_the_crop_flip_and_turn(monkeypatch, views):
    """The images' colours are their coordinates, and the teacher's patches are their mean colours."""
    for number in range(24):
        rows, columns = np.meshgrid(np.linspace(0, 255, 60 + number), np.linspace(0, 255, 80), indexing="ij")
        Path("ramps").mkdir(exist_ok=True)
        Image.fromarray(np.stack([rows, columns, 0 * rows], -1).round().astype(np.uint8)).save(f"ramps/{number}.png")
    encode = TeacherEncoder.encode

    def mean_colours(self, batch, source, with_patches):
        encoded = encode(self, batch, source, with_patches)
        encoded.patches[..., :3] = F.adaptive_avg_pool2d(batch.views[0], 6).permute(0, 2, 3, 1)
        return encoded

    monkeypatch.setattr(TeacherEncoder, "encode", mean_colours)
    geometry = ["views.global_scale=[0.2,0.7]", "views.vertical_flip_p=0.5", "views.quarter_turn_p=0.5"]
    assembly = opened(*cached(["data=folder", "data.path=ramps"], f"teacher.cache_views={views}", *geometry))
    batch = first_batch(assembly, 24)
    _, patches, covered = assembly.learner.method.teacher(batch, grid=4)
    seen = F.adaptive_avg_pool2d(assembly.loaders[0].augmenter.restore(batch.views[0]), 4).permute(0, 2, 3, 1)
    errors = (patches[..., :3] - seen).abs().amax(-1)[covered > 0]
    # At the border of a cached view, the nearest patch is up to half a patch away.
    assert errors.median() < 0.01 and errors.max() < 1 / 12
    assert covered.mean() == 1 if views == 1 else 0.7 < covered.mean() < 1


@pytest.mark.parametrize(
    "options",
    [
        "distributed=fsdp distributed.nproc=3 train.micro_batch_size=2",
        full("distributed=sharded_ddp distributed.nproc=2 data.workers=1 data.cache_mb=0"),
        full("distributed.nproc=2 train.micro_batch_size=3"),
    ],
)
def test_ranks_engines_accumulation_and_a_lost_cache_change_nothing(images, options):
    common = cached(images, "views.quarter_turn_p=0.5", "loss.global_loss=similarities", vit=True)
    train(*common, "run.dir=alone", "teacher.cache_dir=another")
    train(*common, "run.dir=whole", *options.split())
    assert_same_run("whole", "alone", 1e-9)
    assert {path.name: path.read_bytes() for path in files()} == {
        path.name: path.read_bytes() for path in Path("another").glob("*/[0-9a-f]*-*")
    }
    train(*common, "run.dir=broken", *options.split(), "train.stop_at=2")
    shutil.rmtree("cache")
    train(*common, "run.dir=broken", *options.split())
    assert_same_run("broken", "whole", 0)


def test_the_runs_of_a_sweep_share_it_and_further_views_add_to_it(images):
    opened(*cached(images))
    before = files()
    assert len(before) == 2 * (5 + 2)
    moved = shutil.copytree(images[1].partition("=")[2], "moved")
    others = ["seed=3", "data.size=32", "model.width=8", "views.global_scale=[0.2,1]", "data.mean=[0,0,0]"]
    opened(*cached(images, *others, f"data.path={moved}", "train.batch_size=4"))
    assert files() == before
    opened(*cached(images, "teacher.cache_views=3"))
    assert files().items() > before.items() and len(files()) == 3 * (5 + 2)


@pytest.mark.parametrize(
    "change",
    [
        "teacher.weights=other.safetensors",
        "teacher.heads=4",
        "teacher.size=16",
        "teacher.std=[1,1,1]",
        "train.precision=fp32",
        "loss.patch_weight=0",
    ],
)
def test_it_is_never_used_for_another_teacher(images, change):
    write_teacher("other.safetensors", seed=1)
    opened(*cached(images[:2], "teacher.cache_views=1"))
    opened(*cached(images[:2], "teacher.cache_views=1", change))
    assert len(files()) == 2 * 5 and len({path.parent for path in files()}) == 2


def test_an_image_that_changed_in_place_is_encoded_again_though_its_size_and_time_are_the_same():
    for number in range(40):
        write_image(Path(f"flat/{number:02}.bmp"), seed=number)
    common = cached(["data=folder", "data.path=flat"], "teacher.cache_views=1")
    before = cached_features(opened(*common), 40)[1]
    times = os.stat("flat/21.bmp")
    write_image(Path("flat/21.bmp"), seed=99)
    os.utime("flat/21.bmp", ns=(times.st_atime_ns, times.st_mtime_ns))
    after = cached_features(opened(*common), 40)[1]
    assert (before != after).any(1).nonzero().flatten().tolist() == [21]
    assert len(files()) == 3 + 1


def test_an_unreadable_image_is_replaced_and_added_once_it_is_readable(monkeypatch):
    write_classes(Path("train"), 40, seed=0)
    Path("train/ant/000.png").write_bytes(b"not an image")
    common = cached(["data=folder", "data.path=train"], "data.max_bad_fraction=0.1", "teacher.cache_views=1")
    assert "Unreadable images: 1" in train(*common, "run.dir=run")
    before = files()
    assert cached_features(opened(*common), 3)[0].tolist() == [1, 2]
    assert files() == before

    # As when a codec was missing: the bytes stay the same.
    decode = EncodedImage.pixels
    failing = Path("train/ant/003.png").read_bytes()

    def without_a_codec(self, reduction=1):
        if self.content == failing:
            raise UnreadableImage("no codec")
        return decode(self, reduction)

    shutil.rmtree("cache")
    with monkeypatch.context() as patch:
        patch.setattr(EncodedImage, "pixels", without_a_codec)
        assembly = opened(*common, "data.cache_mb=0")
    assert 1 not in first_batch(assembly, 40).indices
    assert assembly.loaders[0].skipped[1] == "it could not be decoded whole for the teacher's cache"
    assert cached_features(opened(*common), 3)[0].tolist() == [1, 2]


def test_a_damaged_file_is_never_trained_on_and_is_made_again(images):
    common = cached(images[:2], "teacher.cache_views=1")
    opened(*common)
    cut, flipped, *_ = files()
    contents = {path: path.read_bytes() for path in files()}
    cut.write_bytes(contents[cut][:-1])
    flipped.write_bytes(contents[flipped][:-9] + bytes(1) + contents[flipped][-8:])
    with pytest.raises(UserError, match=f"{flipped.name}' of the teacher's cache was damaged"):
        first_batch(opened(*common), 66)
    opened(*common)
    assert {path: path.read_bytes() for path in files()} == contents


def slow_teacher():
    """Note each file that is computed, and take long enough over it to be interrupted."""
    encode = TeacherEncoder.encode

    def slowly(*arguments, **options):
        with open("encoded", "a") as file:
            file.write(f"{os.getpgrp()}\n")
        time.sleep(0.1)
        return encode(*arguments, **options)

    TeacherEncoder.encode = slowly


def encodings():
    return Path("encoded").read_text().split()


@pytest.mark.parametrize("number", [signal.SIGTERM, full(signal.SIGKILL)])
def test_an_interrupted_build_goes_on_where_it_stopped(images, number):
    common = cached(images, "run.dir=run", "distributed.nproc=2", "teacher.cache_views=4", "train.steps=1")
    with Command("train", *common, before=slow_teacher) as command:
        wait_for(lambda: len(files()) >= 2)
        os.killpg(command.pid, number)
        wait_for(command.ended)
        wait_for(lambda: not command.family())
    done = files()
    assert len(done) < 4 * 7
    if number == signal.SIGTERM:
        assert status_of("run") == {"state": "stopped", "step": 0, "reason": "SIGTERM"}
    litter = next(iter(done)).with_name(".0123-0.77")
    litter.write_bytes(b"half a file")
    Path("encoded").unlink()
    train(*common, before=slow_teacher)
    assert len(encodings()) == 4 * 7 - len(done) and files().items() > done.items() and not litter.exists()


@pytest.mark.slow
def test_jobs_that_start_together_share_the_work(images):
    common = cached(images, "teacher.cache_views=4")
    jobs = [Command("train", *common, f"run.dir={name}", before=slow_teacher) for name in "ab"]
    for job in jobs:
        job.wait()
    assert len(encodings()) == 4 * 7 and len(set(encodings())) == 2
    assert difference("a", "b") == 0


def test_a_disk_without_room_is_refused_before_anything_is_encoded(images):
    def small_disk():
        usage = shutil.disk_usage(".")
        shutil.disk_usage = lambda path: usage._replace(free=2**20 if "cache" in str(path) else usage.free)

    Path("cache").mkdir()
    for command in ("train", "check"):
        options = ["check.seconds=0"] * (command == "check")
        message = refused(*cached(images, "teacher.cache_views=8", *options), command=command, before=small_disk)
        assert "The teacher's cache needs 6 MiB more" in message and "has 1 MiB free" in message
    assert not files()
    Path("file").touch()
    assert "teacher.cache_dir: " in refused(*cached(images, "teacher.cache_dir=file/cache"))


@pytest.mark.full
def test_a_folder_that_a_rank_cannot_see_is_named_as_such(images):
    def on_another_node():
        is_dir = Path.is_dir
        Path.is_dir = lambda path: is_dir(path) and not (comm.rank() and path.parent.name == "cache")

    common = cached(images, "distributed.nproc=2", "distributed.timeout_s=6")
    assert "a file system that all nodes share" in refused(*common, before=on_another_node)


@pytest.mark.slow
@simulated_cuda.required
def test_cached_outputs_reach_two_gpus_without_a_wait(images):
    common = cached(images, "train.log_every=100", "eval.every_steps=100", "train.steps=3", "data.workers=0")
    train(*common, "run.dir=cpu")
    for report in simulated_cuda.run("train", *common, "run.dir=gpu", "distributed.nproc=2", gpus=2):
        assert 2 in report.steps and [wait for wait in report.waits if wait.step == 2] == []
    assert_same_run("gpu", "cpu", 1e-9)
