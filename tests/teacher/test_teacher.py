"""The `teacher` section, as a user gives it."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from torch.distributed.tensor import DTensor

import sslrun
from sslrun.commands.train.method import build_learner, build_method
from sslrun.data.splits import open_splits
from sslrun.data.views.resize import resized_crop
from tests.manual.pages import examples
from tests.support.commands import ROOT, SMALL, Command, checkpoints, difference, metrics, refused, saved_state, train
from tests.support.masks import write_scenes
from tests.support.methods import full, small
from tests.support.objects import config_of, precision_of, started_learner, steps_of
from tests.support.ranks import on_ranks
from tests.support.starts import start
from tests.support.teachers import (
    TEACHER_MEAN,
    TEACHER_SIZE,
    TEACHER_STD,
    small_teacher,
    teacher_backbone,
    write_teacher,
)

STUDENT = ["loss=distill", "model.width=4", *SMALL, "train.steps=4"]


def test_a_checkpoint_holds_the_checksum_and_a_changed_or_missing_teacher_is_refused(images):
    write_teacher("teacher.safetensors")
    common = [*images, *STUDENT, *small_teacher(), "teacher.weights=teacher.safetensors", "run.dir=run"]
    train(*common, "run.dir=whole")
    train(*common, "train.stop_at=2")
    assert [name for name in saved_state("run") if "teacher" in name] == []
    checksum = json.loads((checkpoints("run")[-1] / "manifest.json").read_text())["teacher"]["checksum"][:12]
    path = Path("teacher.safetensors").absolute()

    path.rename("moved.safetensors")
    assert f"needs its teacher, {path} with checksum {checksum}" in refused(*common)
    write_teacher(path, seed=1)
    assert f"teacher.weights holds another teacher: {path} with checksum {checksum} before" in refused(*common)
    common.append("teacher.weights=moved.safetensors")
    assert "the teacher's heads: 2 before, 4 now" in refused(*common, "teacher.heads=4")
    assert "teacher.size=26 is not a multiple" in refused(*common, "teacher.size=26")
    assert "teacher.cache_views: 0 before, 1 now" in refused(*common, "teacher.cache_views=1")
    train(*common, "train.stop_at=3")
    train("--config-path", "run", "--config-name", "config")
    assert difference("run", "whole") == 0

    Path("moved.safetensors").unlink()
    Command("export", "run.dir=run", "out=student.safetensors").wait()


def test_a_run_is_a_teacher_and_may_go_on_training_meanwhile(images):
    own = [*images, *SMALL, *small("simclr"), "model.width=8", "data.size=32", "train.steps=4", "run.dir=own"]
    train(*own, "train.stop_at=2")
    common = [*images, *STUDENT, "teacher.weights=own", "train.precision=fp64"]
    method = build_method(config_of(*common)).train()
    backbone, _ = sslrun.load("own")
    views = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(method.float().teacher.network(views, with_patches=False)[0], backbone(views))

    assert "The teacher: Its run has not finished" in train(*common, "run.dir=whole")
    train(*common, "run.dir=broken", "train.stop_at=2", "distributed.nproc=2")
    train(*own)
    train(*common, "run.dir=broken", "distributed=fsdp", "distributed.nproc=2", "run.accept_changes=true")
    assert difference("broken", "whole") < 1e-9


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss=distill", "teacher.weights is not set"),
        ("teacher.weights=teacher.safetensors", "loss=simclr has no use for a frozen teacher"),
        ("loss=distill teacher.weights=teacher.safetensors", "add teacher.heads=NUMBER"),
        ("loss=distill teacher.weights=teacher.safetensors teacher.haeds=2", "Did you mean teacher.heads?"),
        ("loss=distill teacher.weights=teacher.safetensors teacher.heads=2 teacher.size=30", "teacher.size=30 is not"),
        ("loss=distill teacher.weights=teacher.safetensors teacher.model=timm", "Write teacher.name=timm"),
        ("loss=distill teacher.weights=model.safetensors", "/model.safetensors"),
        ("loss=distill teacher.weights=teacher.safetensors teacher.heads=2 teacher.mean=[0.5]", "teacher.mean"),
    ],
)
def test_errors_name_the_teachers_keys(overrides, message):
    write_teacher("teacher.safetensors")
    output = refused(*overrides.split())
    assert message in output and "model.weights=" not in output


def teacher_elements(engine):
    config = config_of(*SMALL, *small("distill"), f"distributed={engine}", "train.precision=bf16")
    learner, [step] = started_learner(config, 1)
    learner.step(*step)
    weights = list(learner.method.teacher.parameters())
    assert not any(weight.requires_grad for weight in weights)
    return sum((weight.to_local() if isinstance(weight, DTensor) else weight).numel() for weight in weights)


def test_the_teacher_is_sharded_under_fsdp():
    whole = sum(weight.numel() for weight in teacher_backbone().parameters())
    shares = on_ranks(2, teacher_elements, "fsdp")
    assert sum(shares) == whole and max(shares) < 0.55 * whole


def test_a_teacher_that_is_held_in_16_bits_gives_what_autocast_would():
    config = config_of(*SMALL, *small("distill"), "train.precision=bf16")
    precision = precision_of(config)
    [rounded] = on_ranks(1, lambda: teacher_outputs(build_learner(config, precision).method, config, torch.bfloat16))
    [plain] = on_ranks(1, lambda: teacher_outputs(build_method(config).float(), config, torch.float32))
    assert np.array_equal(rounded, plain)


def teacher_outputs(method, config, dtype):
    assert method.teacher.network.backbone.blocks[0].mlp.fc1.weight.dtype == dtype
    with precision_of(config).autocast():
        return method.teacher(steps_of(config, 1)[0][0]).patches.tolist()


def teachers_features(source):
    images = [source.open(index).pixels() for index in range(len(source))]
    pixels = np.stack([resized_crop(image, (0, 0, *image.shape[:2]), TEACHER_SIZE) for image in images])
    views = torch.tensor((pixels / 255 - TEACHER_MEAN) / TEACHER_STD).permute(0, 3, 1, 2)
    return teacher_backbone().double()(views).detach().numpy()


def teachers_knn(config):
    """By scikit-learn, on the whole images."""
    splits = open_splits(config.data)
    sets = [(teachers_features(source), source.labels) for source in (splits.train, splits.val)]
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    return 100 * knn.fit(*sets[0]).score(*sets[1])


@pytest.mark.parametrize("options", ["teacher.cache_views=0 distributed.nproc=2", "teacher.cache_views=1"])
def test_the_verdict_shows_the_student_beside_the_teacher_and_its_own_start(images, options):
    common = [*images, *SMALL, *start("convnet", "distill"), "train.steps=3", "train.precision=fp64"]
    output = train(*common, *options.split(), "teacher.cache_dir=cache", "run.dir=run")
    (_, first), *_, (_, last) = metrics("run", "val/knn_top1")
    teacher = teachers_knn(config_of(*common))
    assert f"kNN top-1: {first:.2f}% at the start, {last:.2f}% at step 3; the teacher has {teacher:.2f}%." in output
    assert 100 / 3 < teacher < 100, "a score that can be wrong in both directions"


def test_without_labels_the_verdict_shows_how_near_the_student_has_come(images):
    Path("flat").mkdir()
    for path in Path(images[1].partition("=")[2]).glob("*/*.png"):
        shutil.copy(path, "flat")
    common = ["data=folder", "data.path=flat", *SMALL, *start("vit", "distill"), "train.precision=fp64"]
    output = train(*common, "train.steps=3", "run.dir=run")
    source = open_splits(config_of(*common).data).train
    backbone, preprocess = sslrun.load("run")
    student = backbone(torch.stack([preprocess(source.name(index)) for index in range(66)])).detach().numpy()
    # Of 66 images, 2% are one and 10% are six.
    nearest, near = (
        NearestNeighbors(n_neighbors=count, metric="cosine").fit(features).kneighbors(return_distance=False)
        for count, features in ((1, teachers_features(source)), (6, student))
    )
    shared = (nearest == near).any(axis=1).mean()
    assert 0.2 < shared < 0.9
    assert re.search(rf"shared with the teacher: \d+% at the start, {shared:.0%} at step 3", output)
    # Leaving its start is no sign of ruin in a student.
    assert "Not tested against the starting weights: that takes labelled" in output


@pytest.mark.parametrize("views", [full(0), 1])
def test_check_counts_the_teacher_and_builds_no_cache(images, views):
    common = [*images, *STUDENT, *small_teacher(), f"teacher.cache_views={views}", "teacher.cache_dir=cache"]
    output = Command("check", *common, "check.seconds=0").wait()
    assert re.search(r"Teacher\n  0.0M parameters at 24 pixels: [\d,.]+ views/s", output)
    assert not Path("cache").exists()
    if not views:
        assert re.search(r"it takes about \d+% of a step", output)
        return
    train(*common)
    size = sum(path.stat().st_size for path in Path("cache").glob("*/*-0")) / 2**20
    assert f"its cache takes {size:.1f} MiB" in output and "about 0% of that is there" in output
    assert "about 100% of that is there" in Command("check", *common, "check.seconds=0").wait()


@pytest.mark.parametrize("views", [full(0), 2])
def test_a_users_method_gets_the_teacher(images, views):
    page = (ROOT / "docs" / "extending.md").read_text()
    (example,) = [example for example in examples(page) if example.path == "regress.py"]
    Path(example.path).write_text(example.code)
    for group, text in {"loss": "name: regress.Regress", "views": "global_count: 2", "optim": "name: adamw"}.items():
        Path("configs", group).mkdir(parents=True)
        Path("configs", group, "regress.yaml").write_text(text)
    common = [*images, *STUDENT[1:], *small_teacher(), "loss=regress", "train.precision=fp64"]
    common += [f"teacher.cache_views={views}", "teacher.cache_dir=cache", "--config-dir", "configs"]

    def findable():
        sys.path.append(str(Path.cwd()))

    train(*common, "run.dir=one", before=findable)
    train(*common, "run.dir=two", "distributed=fsdp", "distributed.nproc=2", before=findable)
    assert difference("one", "two") < 1e-9
    assert [name for name in saved_state("two") if name.startswith("model/") and "teacher" in name] == []


@pytest.mark.slow
def test_the_teachers_miou_is_what_evaluate_gives_it():
    write_scenes(Path("streets"))
    paths = {"path": "train/images", "val_path": "val/images", "masks": "train/masks", "val_masks": "val/masks"}
    data = ["data=folder", *(f"data.{key}=streets/{path}" for key, path in paths.items()), "train.precision=fp32"]
    student = [*STUDENT, *small_teacher(), "train.batch_size=4", "teacher.cache_views=1", "distributed.nproc=2"]
    output = train(*data, *student, "run.dir=run")
    renamed = {"weights": "model", "heads": "model", "size": "data", "mean": "data", "std": "data"}
    keys = [key.removeprefix("teacher.").split("=") for key in small_teacher()]
    teacher = [f"{renamed[name]}.{name}={value}" for name, value in keys if name in renamed]
    miou = sslrun.evaluate(*teacher, *data, "eval=segmentation")["miou"]
    assert re.search(rf"mIoU: .* at step 4; the teacher has {miou:.2f}%", output)


def test_a_student_with_weights_trains_whole_and_without_an_anchor():
    adapt = config_of(*SMALL, *start("vit", "distill")).adapt
    assert (adapt.name, adapt.anchor) == ("full", 0)
    assert config_of(*SMALL, *start("vit", "distill"), "adapt.anchor=1").adapt.anchor == 1
