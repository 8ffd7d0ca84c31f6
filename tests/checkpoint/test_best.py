import json
import shlex
import shutil
from pathlib import Path

import pytest

from sslrun.checkpoint.best import Score
from sslrun.diagnostics.validation import Validator
from sslrun.methods.base import Method
from tests.support.commands import TINY, Command, checkpoints, metrics, refused, train

KNN = {0: 90.0, 1: 40.0, 2: 70.0, 3: 50.0, 4: 60.0}


def scripted_knn():
    """So that the best is neither the first nor the last."""
    validate = Validator.__call__

    def scripted(self, progress, *rest):
        findings = validate(self, progress, *rest)
        findings.metrics["val/knn_top1"] = KNN[progress.step]
        return findings

    Validator.__call__ = scripted


@pytest.fixture
def common(images):
    return [*images, *TINY, "train.steps=4", "eval.every_steps=1", "eval.batch_size=66", "checkpoint.keep=1"]


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def best_of(run):
    (folder,) = Path(run, "checkpoints/best").iterdir()
    return manifest(folder)


def test_the_best_outlives_newer_checkpoints_and_the_verdict_leads_to_it(common):
    common += ["run.dir=my run"]
    train(*common, "train.stop_at=2", before=scripted_knn)
    second = manifest(checkpoints("my run")[0])
    shutil.rmtree("my run/checkpoints/best")  # As after a kill between the validation and its save.
    train(*common, "train.stop_at=3", before=scripted_knn)
    output = train(*common, before=scripted_knn)
    best = best_of("my run")
    assert (best["step"], best["files"]) == (2, second["files"])
    assert best["best"] == {"metric": "val/knn_top1", "value": 70}
    assert [path.name for path in checkpoints("my run")] == ["step-00000004"]
    assert "kNN top-1: 90.00% untrained, 60.00% at step 4" in output
    assert "Best checkpoint, with kNN top-1 70.00%" in output and "The loader was" in output
    commands = [shlex.split(line)[1:] for line in output.partition("Next:\n")[2].splitlines()]
    assert [command[0] for command in commands] == ["evaluate", "export"]
    for command in commands:
        assert "step 2" in Command(*command).wait()


def test_a_best_ahead_of_the_checkpoint_stays_and_one_of_an_unsaved_attempt_is_set_aside(common):
    common += ["run.dir=run"]
    train(*common, "train.stop_at=1", before=scripted_knn)
    shutil.copytree(checkpoints("run")[0], "first")
    train(*common, "train.stop_at=2", before=scripted_knn)
    expected = best_of("run")
    shutil.rmtree(checkpoints("run")[0])  # As after a kill before the second save.
    shutil.copytree("first", "run/checkpoints/step-00000001")
    assert "Continuing from step 1" in train(*common, "train.stop_at=3", before=scripted_knn)
    assert best_of("run") == expected
    shutil.rmtree(checkpoints("run")[0])
    Path("run/status.json").write_text('{"state": "failed", "step": 3}')
    assert "Use run.checkpoint=best" in Command("export", "run.dir=run", "out=a.pt").wait(2)
    assert "earlier-best-1" in train(*common, "seed=1", "train.stop_at=1", before=scripted_knn)
    assert Path("run/checkpoints/earlier-best-1/step-00000002/manifest.json").exists()
    assert (best_of("run")["step"], best_of("run")["config"]["seed"]) == (1, 1)


def test_which_score_wins():
    assert Score("val/knn_top1", 5, 2).beats(Score("val/knn_top1", 5, 1))
    assert not Score("val/knn_top1", 5, 2).beats(Score("val/knn_top1", 5, 2))
    assert not Score("val/knn_top1", 5, 2).beats(Score("val/knn_top1", 5, 0))
    assert Score("val/loss", 1, 1).beats(Score("val/loss", 2, 2))
    assert Score("health/rankme", 1, 1).beats(Score("val/knn_top1", 99, 2))
    assert not Score("val/loss", float("nan"), 1).beats(None)


def test_a_figure_that_is_not_measured_is_refused(images):
    assert "checkpoint.best=val/loss needs data.val_path" in refused(*images[:2], *TINY, "checkpoint.best=val/loss")


def test_features_that_are_not_finite_get_no_accuracy_and_are_never_best(images):
    def overflow():
        Method.features = lambda self, images: self.backbone(images) / 0

    train(*images, *TINY, "train.steps=2", "run.dir=run", before=overflow)
    assert metrics("run", "train/loss") and not metrics("run", "val/knn_top1")
    assert not list(Path("run/checkpoints").glob("best/step-*"))


def test_the_verdict_does_not_call_loaded_weights_untrained(images):
    train(*images, *TINY, "train.steps=1", "run.dir=first")
    output = train(*images, *TINY, "train.steps=1", "model.weights=first", "run.dir=second")
    assert "% at the start" in output and "untrained" not in output
