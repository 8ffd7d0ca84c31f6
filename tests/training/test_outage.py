"""Images that go away for a while leave no trace in the run."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from sslrun.checkpoint.outage import Miss, MissingImages
from sslrun.diagnostics.diagnostics import Diagnostics
from sslrun.diagnostics.feature_sample import FeatureSampler
from sslrun.runtime import comm
from sslrun.training.learner import Learner
from sslrun.training.trainer import Trainer
from tests.support.commands import TINY, checkpoints, difference, metrics, refused, status_of, train
from tests.support.images import write_classes
from tests.support.masks import write_scenes

KEYS = [
    *("data=folder", "data.path=train", "data.val_path=val", "data.cache_mb=0", "data.workers=0", *TINY),
    *("train.steps=12", "train.precision=fp32", "checkpoint.every_steps=2", "checkpoint.keep=1", "eval.every_steps=3"),
]
TOLERANT = [*KEYS, "data.max_bad_fraction=0.9"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    write_classes(folder / "train", 48, seed=0)
    write_classes(folder / "val", 12, seed=1)
    train(*KEYS, "run.dir=run", before=lambda: os.chdir(folder))
    return folder / "run"


@pytest.fixture(autouse=True)
def _with_own_images(unbroken, _in_a_scratch_folder):
    for name in ("train", "val"):
        shutil.copytree(unbroken.with_name(name), name)


def during_steps(actions):
    """For `before`: rank 0 does each action once, in the step that begins with that many steps done."""

    def install():
        original = Learner.step

        def step(self, batch, progress, **options):
            if comm.rank() == 0 and progress.step in actions and not Path(f"done{progress.step}").exists():
                Path(f"done{progress.step}").touch()
                actions[progress.step]()
            return original(self, batch, progress, **options)

        Learner.step = step

    return install


def take_away(folder="train/ant"):
    return lambda: os.rename(folder, "away")


def bring_back(folder="train/ant"):
    return lambda: os.rename("away", folder)


def entries(run):
    return sorted(str(path.relative_to(run)) for path in Path(run).rglob("*") if "tfevents" not in path.name)


def assert_like(unbroken):
    assert difference("run", unbroken) == 0 and status_of("run")["state"] == "finished"
    for key in ("train/loss", "val/loss", "val/knn_top1"):
        assert metrics("run", key) == metrics(unbroken, key)
    assert entries("run") == entries(unbroken)


def test_an_outage_that_ends_the_run_is_undone_by_the_next_start(unbroken):
    assert "If their storage is away" in refused(*KEYS, "run.dir=run", before=during_steps({4: take_away()}))
    bring_back()()
    assert "goes back to step 4" in train(*KEYS, "run.dir=run")
    assert_like(unbroken)


def test_an_outage_within_the_limit_that_spans_several_saves_is_undone_at_once(unbroken):
    output = train(*TOLERANT, "run.dir=run", before=during_steps({3: take_away(), 8: bring_back()}))
    assert "goes back to step 4" in output
    assert_like(unbroken)


@pytest.mark.full
@pytest.mark.parametrize(
    ("folder", "first", "place"), [("train/ant", 0, "its start"), ("val/ant", 4, "step 6"), ("train/bee", 9, "step 10")]
)
def test_an_outage_at_any_time_is_undone_after_a_kill(unbroken, folder, first, place):
    actions = {first: take_away(folder), 11: lambda: os.killpg(0, signal.SIGKILL)}
    train(*TOLERANT, "run.dir=run", before=during_steps(actions), status=-signal.SIGKILL)
    bring_back(folder)()
    assert f"goes back to {place}" in train(*TOLERANT, "run.dir=run")
    assert_like(unbroken)


@pytest.mark.full
def test_files_that_were_empty_for_a_while_are_an_outage_too(unbroken):
    def empty():
        shutil.copytree("train/ant", "copy")
        for path in Path("train/ant").iterdir():
            path.write_bytes(b"")

    refused(*KEYS, "run.dir=run", before=during_steps({3: empty}))
    shutil.copytree("copy", "train/ant", dirs_exist_ok=True)
    train(*KEYS, "run.dir=run")
    assert_like(unbroken)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["ddp", "sharded_ddp", "fsdp"])
def test_several_ranks_go_back_together(engine):
    keys = [*TOLERANT, f"distributed={engine}", "distributed.nproc=2", "data.workers=1"]
    train(*keys, "run.dir=whole")
    output = train(*keys, "run.dir=run", before=during_steps({2: take_away(), 8: bring_back()}))
    assert "goes back to step" in output
    assert_like(Path("whole"))


@pytest.mark.parametrize(
    ("lost", "ranks"),
    [
        ("scenes/val/masks/001.png", 1),
        pytest.param("scenes/train/masks/003.png", 2, marks=pytest.mark.full),
        pytest.param("scenes/val/masks", 2, marks=pytest.mark.full),
    ],
)
def test_a_score_that_lacked_masks_is_measured_again(lost, ranks):
    keys = [*KEYS, *write_scenes("scenes", train=24), "checkpoint.best=val/miou", f"distributed.nproc={ranks}"]
    train(*keys, "run.dir=whole")
    output = train(*keys, "run.dir=run", before=during_steps({4: take_away(lost), 7: bring_back(lost)}))
    assert "val/miou leaves out" in output and "goes back to step 6" in output
    assert len(metrics("run", "val/miou")) == 5 and metrics("run", "val/miou") == metrics("whole", "val/miou")
    assert difference("run", Path("whole")) == 0 and entries("run") == entries("whole")


def test_an_image_that_goes_missing_at_the_end_of_a_validation_is_noted_before_its_scores(unbroken):
    def lose_images_late_and_die_after_the_report():
        measure = FeatureSampler.__call__
        report = Diagnostics._report

        def measure_without_images(self, between_batches):
            if Path("done5").exists():
                take_away("val/cat")()  # These are the last batch.
            return measure(self, between_batches)

        def report_and_die(self, progress, *findings):
            figures = report(self, progress, *findings)
            if progress.step == 6:
                self.monitor.flush()
                while not Path("run/checkpoints/step-00000006").exists():
                    time.sleep(0.01)
                os.killpg(0, signal.SIGKILL)
            return figures

        during_steps({5: lambda: None})()
        FeatureSampler.__call__ = measure_without_images
        Diagnostics._report = report_and_die

    train(*TOLERANT, "run.dir=run", before=lose_images_late_and_die_after_the_report, status=-signal.SIGKILL)
    bring_back("val/cat")()
    train(*TOLERANT, "run.dir=run")
    assert metrics("run", "health/rankme") == metrics(unbroken, "health/rankme")
    assert_like(unbroken)


def test_a_deleted_file_costs_no_steps_and_leaves_no_further_checkpoint():
    output = train(*TOLERANT, "run.dir=run", before=during_steps({3: Path("train/ant/000.png").unlink}))
    assert "goes back" not in output and "000.png\tNo such file" in Path("run/skipped.tsv").read_text()
    assert [path.name for path in checkpoints("run")] == ["step-00000012"]
    assert len(os.listdir("run/checkpoints/best")) == 1 and not Path("run/.missing.jsonl").exists()


def test_an_image_counts_as_deleted_after_two_epochs_and_at_least_a_thousand_steps():
    for steps_per_epoch, last_watched in ((10, 1007), (5000, 10_007)):
        missing = MissingImages(Path("missing"), [])
        missing.add([Miss(source=0, image=3, name_checksum=0, clean_step=7, saved_step=5, listed=0)])
        missing.forget_if_old(last_watched, steps_per_epoch)
        assert missing.clean_step == 7
        missing.forget_if_old(last_watched + 1, steps_per_epoch)
        assert missing.clean_step is None and not Path("missing").exists()


def test_later_checkpoints_stay_if_the_one_from_before_the_outage_is_damaged():
    train(*TOLERANT, "run.dir=run", "train.stop_at=8", before=during_steps({3: take_away()}))
    held = checkpoints("run")[0]
    (held / "rank-00000.safetensors").write_bytes(b"")
    bring_back()()
    output = train(*TOLERANT, "run.dir=run", "train.stop_at=9")
    assert "is damaged or gone" in output and "Continuing from step 8" in output


@pytest.mark.full
def test_another_image_in_the_place_of_a_missing_one_is_no_outage():
    rows = [f"{path},{path.parent.name}\n" for path in sorted(Path("val").glob("*/*.png"))]
    Path("val.csv").write_text("".join(["path,label\n", *rows]))
    keys = [*TOLERANT, "data.val_path=val.csv", "run.dir=run"]
    Path(rows[3].partition(",")[0]).unlink()
    train(*keys, "train.stop_at=4")
    assert Path("run/.missing.jsonl").exists()
    Path("val.csv").write_text("".join(["path,label\n", *rows[:3], *rows[4:]]))
    assert "Continuing from step 4" in train(*keys, "train.stop_at=5")


@pytest.mark.full
def test_a_run_gets_to_its_end_on_storage_that_keeps_failing():
    def fail_in_every_first_step():
        original = Trainer._step

        def step(self, batches, is_first):
            if not is_first:
                return original(self, batches, is_first)
            take_away()()
            try:
                return original(self, batches, is_first)
            finally:
                bring_back()()

        Trainer._step = step

    output = train(*TOLERANT, "run.dir=run", "train.steps=3", "eval.every_steps=0", before=fail_in_every_first_step)
    assert output.count("goes back to its start") == 3 and "only replaces them" in output
    assert status_of("run")["state"] == "finished" and "No such file" in Path("run/skipped.tsv").read_text()
