"""A run that is stopped and started again ends as if nothing had happened."""

import json
import shutil
from pathlib import Path

import pytest

from sslrun.methods.registry import METHODS
from tests.support.commands import (
    CONFIG_DIR,
    SMALL,
    TINY,
    checkpoints,
    difference,
    metrics,
    refused,
    status_of,
    train,
)
from tests.support.images import write_classes, write_image
from tests.support.methods import for_every_method, small
from tests.support.ranks import wait_for
from tests.support.tensorboard import scalars, served

CURVES = ("train/loss", "train/lr", "train/grad_norm", "val/loss", "val/knn_top1")


def setting_of(images, method):
    extra = ["loss.dropout=0.2"] if method == "probe" else []
    return [*images, *SMALL, *small(method), "train.steps=8", *extra]


# They keep no kind of state that DINO and DeepCluster v2 do not.
NOT_IN_CI = ["ibot", "ijepa", "jigsaw", "npid", "pirl"]


@pytest.mark.parametrize(
    ("method", "engine"), for_every_method(["fsdp", "ddp", "sharded_ddp"], always=["probe"], never=NOT_IN_CI)
)
def test_resuming_is_bit_identical_on_three_ranks(images, method, engine):
    """The first stop comes while the probe's layer is frozen, the second in the middle of the next epoch."""
    common = [
        *setting_of(images, method),
        "views.stages=[12,16]",
        f"distributed={engine}",
        "distributed.nproc=3",
        *CONFIG_DIR,
    ]
    train("run.dir=whole", *common)
    for stop in (2, 7):
        train("run.dir=broken", f"train.stop_at={stop}", *common)
        assert status_of("broken") == {"state": "stopped", "step": stop, "reason": "train.stop_at"}
    assert "Continuing from step 7" in train("run.dir=broken", *common)
    assert difference("broken", "whole") == 0
    for key in CURVES:
        assert metrics("broken", key) == metrics("whole", key)
    assert status_of("broken")["state"] == "finished"


@pytest.mark.parametrize(
    "options",
    [
        "distributed.static_graph=true distributed.reduce_buffer_size=500 train.micro_batch_size=2",
        "distributed=sharded_ddp loss.unused=varying optim=lars",
        "distributed=fsdp train.precision=fp16 optim=sgd",
        "distributed.sync_batchnorm=false train.precision=bf16",
    ],
)
def test_resuming_is_bit_identical_with_options(images, options):
    common = [*setting_of(images, "probe"), *options.split(), "distributed.nproc=3", *CONFIG_DIR]
    train("run.dir=whole", *common)
    train("run.dir=broken", "train.stop_at=4", *common)
    train("run.dir=broken", *common)
    assert difference("broken", "whole") == 0


@pytest.mark.parametrize("method", [pytest.param(m, marks=() if m == "probe" else pytest.mark.full) for m in METHODS])
def test_resuming_on_other_engines_and_ranks(images, method):
    common = [
        *setting_of(images, method),
        "train.precision=fp64",
        *(["loss.dropout=0"] * (method == "probe")),
        *CONFIG_DIR,
    ]
    train("run.dir=whole", *common)
    train("run.dir=fsdp", "distributed=fsdp", "distributed.nproc=2", "train.stop_at=2", *common)
    for name, options in {
        "ddp": ["data.workers=1"],
        "sharded": ["distributed=sharded_ddp", "distributed.nproc=3"],
    }.items():
        shutil.copytree("fsdp", name)
        train(f"run.dir={name}", *options, "train.stop_at=6", *common)
        train(f"run.dir={name}", "distributed=fsdp", "distributed.nproc=3", *common)
        assert difference(name, "whole") < 1e-9


def test_steps_after_the_checkpoint_leave_one_clean_curve(images):
    common = [*images, *TINY, "train.steps=9", "checkpoint.every_steps=3", "eval.every_steps=2"]
    train("run.dir=whole", *common)
    train("run.dir=run", "train.stop_at=5", *common)
    shutil.rmtree(checkpoints("run")[-1])  # As after a kill in step 6.
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 6, "train/lo')
    assert "Continuing from step 3" in train("run.dir=run", *common)
    for key in CURVES:
        assert metrics("run", key) == metrics("whole", key)
        assert [step for step, _ in scalars("run", key)] == [step for step, _ in metrics("whole", key)]
        assert dict(scalars("run", key)) == pytest.approx(dict(metrics("whole", key)), rel=1e-6)
    with served("run") as fetch:  # The server has another reader than the library.

        def shown():
            return [step for _, step, _ in fetch("plugin/scalars/scalars", run=".", tag="train/loss") or []]

        assert wait_for(lambda: 9 in shown() and shown()) == list(range(1, 10))


def test_a_finished_run_says_so_and_changes_nothing(images):
    common = [*images, *TINY, "train.steps=2", "run.dir=run"]
    train(*common)
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file() and path.name != "train.log"}
    assert "already finished, at step 2" in train(*common, "distributed.nproc=2")
    assert {path: path.read_bytes() for path in files} == files


def test_the_stored_config_continues_the_run(images):
    train(*images, *TINY, "train.steps=4", "run.dir=whole")
    train(*images, *TINY, "train.steps=4", "run.dir=run", "train.stop_at=2")
    shutil.copytree("run", "a copy")
    train("--config-path", "a copy", "--config-name", "config")
    assert difference("a copy", "whole") == 0 and status_of("run")["step"] == 2


def test_a_run_without_its_checkpoints_does_not_silently_start_again(images):
    train(*images[:2], *TINY, "train.steps=2", "run.dir=run")
    shutil.rmtree("run/checkpoints")
    assert "its checkpoints are gone" in refused(*images[:2], *TINY, "train.steps=2", "run.dir=run")


def test_a_changed_setting_is_refused_until_accepted(images):
    common = [*images, *TINY, "run.dir=run"]
    train(*common, "train.steps=2")
    message = refused(*common, "train.steps=4", "optim.lr=0.5", "seed=1", "train.log_every=7")
    for line in ("train.steps: 2 before, 4 now", "before, 0.5 now", "seed: 0 before, 1 now", "run.accept_changes=true"):
        assert line in message
    assert "log_every" not in message
    assert "BatchNorm's group" in refused(*common, "train.steps=2", "train.micro_batch_size=6")
    assert "does not fit" in refused(*common, "train.steps=4", "model.width=8", "run.accept_changes=true")
    assert status_of("run")["state"] == "finished"
    assert "train.steps: 2 before, 4 now" in train(*common, "train.steps=4", "optim=sgd", "run.accept_changes=true")
    assert status_of("run")["step"] == 4


def test_data_may_move_and_grow_but_not_be_another_set(tmp_path):
    write_classes(tmp_path / "first", 40, seed=0)
    common = ["data=folder", *TINY, "train.steps=6"]
    train(*common, "data.path=first", "run.dir=whole")
    train(*common, "data.path=first", "run.dir=run", "train.stop_at=2")
    write_classes(tmp_path / "lookalike", 40, seed=5)
    assert "training images are not the same" in refused(*common, "data.path=lookalike", "run.dir=run")
    shutil.move("first", "moved")
    write_image(tmp_path / "moved" / "ant" / "00 new.png")
    shutil.copytree("run", "grown")
    assert "holds 41 images. The run keeps to its own 40" in train(*common, "data.path=moved", "run.dir=run")
    assert difference("run", "whole") == 0
    assert "40 before, 41 now" in train(*common, "data.path=moved", "run.dir=grown", "run.accept_changes=true")


def test_a_deleted_file_does_not_stop_a_resumed_run(tmp_path):
    write_classes(tmp_path / "data", 120, seed=0)
    common = ["data=folder", "data.path=data", *TINY, "train.steps=22", "run.dir=run"]
    train(*common, "train.stop_at=2")
    (tmp_path / "data" / "ant" / "000.png").unlink()
    train(*common)
    assert "ant/000.png\tNo such file" in Path("run/skipped.tsv").read_text()


def test_changed_versions_are_reported(images):
    def other_version():
        import sslrun

        sslrun.__version__ = "0.0.1"

    common = [*images, *TINY, "train.steps=2", "run.dir=run"]
    train(*common, "train.stop_at=1", before=other_version)
    assert json.loads((checkpoints("run")[0] / "manifest.json").read_text())["versions"]["torch"]
    assert "warning: sslrun was 0.0.1" in train(*common)
