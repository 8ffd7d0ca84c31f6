"""What a run leaves, and how it looks."""

import csv
import fcntl
import os
import pty
import struct
import sys
import termios
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from tests.support.commands import TINY, Command, checkpoints, difference, metrics, refused, status_of, train
from tests.support.images import write_classes
from tests.support.methods import full
from tests.support.ranks import wait_for
from tests.support.tensorboard import served

TRAINING_KEYS = [
    "train/loss",
    "train/lr",
    "train/grad_norm",
    "speed/images_per_s",
    "speed/data_wait",
    "memory/peak_mib",
]


def test_the_demo_learns():
    output = train("train.steps=150", "model.width=8", "eval.bank_size=2000", "eval.every_steps=150")
    (folder,) = Path("runs").iterdir()
    (_, untrained), (_, trained) = metrics(folder, "val/knn_top1")
    assert trained > untrained + 2 and metrics(folder, "val/loss")[1][1] < metrics(folder, "val/loss")[0][1] - 1
    assert "tensorboard --logdir" in output and os.listdir() == ["runs"]


def test_the_run_folder_and_a_real_tensorboard(images):
    folder = "my run (é, 100%)"
    output = train(*images, *TINY, "train.epochs=2", "train.log_every=4", f"run.dir={folder}", "distributed.nproc=2")
    assert output.count("Finished") == 1 and "images/s" in output
    assert Path(folder, "train.log").read_text().count("\n") == output.count("\n")
    assert OmegaConf.load(f"{folder}/config.yaml").train.epochs == 2
    assert status_of(folder) == {"state": "finished", "step": 10, "reason": None}
    assert [path.name for path in checkpoints(folder)] == ["step-00000010"]
    with served(folder) as fetch:
        for key in [*TRAINING_KEYS, "val/loss", "val/knn_top1"]:
            expected = dict(metrics(folder, key))
            assert list(expected) == ([1, 4, 8, 10] if key in TRAINING_KEYS else [0, 5, 10])
            wait_for(lambda: len(fetch("plugin/scalars/scalars", run=".", tag=key) or []) == len(expected))  # noqa: B023
            assert {
                step: value for _, step, value in fetch("plugin/scalars/scalars", run=".", tag=key)
            } == pytest.approx(expected)
        assert len(fetch("plugin/images/images", run=".", tag="views", sample=0)) == 1
        assert "batch_size: 12" in fetch("plugin/text/text", run=".", tag="config/text_summary")[0]["text"]


def test_a_file_gets_plain_lines(images):
    def redirect():
        os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), sys.stdout.fileno())

    train(*images[:2], *TINY, "train.steps=3", "eval.every_steps=0", "run.dir=run", before=redirect)
    output = Path("output").read_bytes()  # Reading text would turn each carriage return into a line break.
    assert b"\r" not in output
    assert output.count(b"images/s") == 3


def test_a_terminal_gets_a_bar(images):
    reader, terminal = pty.openpty()

    def attach():
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
        os.dup2(terminal, sys.stdout.fileno())

    train(*images, *TINY, "train.steps=3", "eval.every_steps=0", "run.dir=run", before=attach)
    screen = os.read(reader, 2**16).decode()
    assert "100%|" in screen and "images/s" in screen and " left" in screen and "left\r\n" not in screen
    assert Path("run/train.log").read_text().count("images/s") == 3


def test_workers_and_the_cache_change_nothing(images):
    common = [*images[:2], *TINY, "train.steps=7"]
    train(*common, "run.dir=first")
    train(*common, "run.dir=second", "data.workers=2", "data.cache_mb=0")
    train(*common, "run.dir=other", "seed=1")
    assert difference("first", "second") == 0 < difference("first", "other")
    assert not metrics("first", "val/loss")


@pytest.mark.parametrize("engine", ["ddp", "sharded_ddp", full("fsdp")])
def test_a_resnet_trains(images, engine):
    overrides = ["model=resnet18", "data.size=8", "train.batch_size=4", "train.steps=2", "optim=lars", "optim.lr=1"]
    train(*images[:2], *overrides, f"distributed={engine}", "distributed.nproc=2", "run.dir=run")
    assert status_of("run")["state"] == "finished"


def test_a_key_without_effect_is_pointed_out(images):
    output = train(*images[:2], *TINY, "train.steps=1", "distributed=fsdp", "distributed.reduce_buffer_size=0")
    assert "distributed.reduce_buffer_size has no effect with distributed=fsdp" in output


def test_unreadable_images_are_listed_once_on_any_layout():
    write_classes(Path("data"), 46, seed=0)
    bad = [Path('data/ant/tab\tand "quote".png').absolute(), Path("data/bee/line\nbreak\r.jpg").absolute()]
    for path in bad:
        path.write_text("<html>404</html>")
    common = ["data=folder", "data.path=data", *TINY, "train.steps=9", "train.precision=fp64"]
    assert "2 of 48 images are unreadable" in refused(*common, "run.dir=refused")
    assert not Path("refused").exists()
    train(*common, "data.max_bad_fraction=0.05", "run.dir=first")
    uncached = [*common, "data.cache_mb=0", "distributed.nproc=2", "run.dir=second"]
    # Or the health sample would meet both before the first step.
    assert "data.max_bad_fraction=0.03" in refused(*uncached, "data.max_bad_fraction=0.03", "eval.every_steps=0")
    assert checkpoints("second") and status_of("second")["state"] == "failed"
    train(*uncached, "data.max_bad_fraction=0.05")
    assert difference("first", "second") < 1e-9
    for folder in ("first", "second"):
        with open(f"{folder}/skipped.tsv", newline="") as file:
            assert sorted(row["path"] for row in csv.DictReader(file, delimiter="\t")) == [str(path) for path in bad]


def test_a_sweep_gives_each_job_a_folder_and_outlives_a_bad_one(images):
    output = Command("train", "-m", *images[:2], *TINY, "train.steps=1", "optim.lr=0.1,-1,0.3", "run.dir=sweep").wait(2)
    assert "error in job 1: optim.lr=-1" in output
    assert [metrics(f"sweep/{job}", "train/lr") for job in (0, 2)] == [[(1, 0.1)], [(1, 0.3)]]
