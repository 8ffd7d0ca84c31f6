"""Real runs that ruin good weights, and what the user is told."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from scipy import stats

from sslrun.commands.train.advice import advice_if_worse
from sslrun.models.build import build_backbone
from sslrun.weights.from_run import read_run
from tests.support.commands import Command, checkpoints, metrics, status_of, train
from tests.support.objects import assert_same, config_of
from tests.support.ruin import HARMLESS, RUINOUS, judgements, write_ruinable

slow = pytest.mark.slow
full = pytest.mark.full


def closing_lines(output):
    """Return what follows the last validation's line."""
    lines = output.splitlines()
    last = max(number for number, line in enumerate(lines) if line.startswith("step "))
    return lines[last + 1 :]


def assert_is_the_start(tensors, ruinable):
    start = load_file(ruinable.weights)
    assert_same({name: tensor.to(start[name].dtype) for name, tensor in tensors.items()}, start)


@pytest.fixture(scope="module")
def ruinable(tmp_path_factory):
    return write_ruinable(tmp_path_factory.mktemp("ruinable"))


@pytest.fixture(scope="module")
def ruined(ruinable, tmp_path_factory):
    """Return a run's folder and its output. Its last step is saved before it is validated."""
    folder = tmp_path_factory.mktemp("ruined")
    output = train(*ruinable.validated, RUINOUS, "checkpoint.every_steps=2", "checkpoint.keep=3", f"run.dir={folder}")
    return folder, output


def test_a_worse_run_says_so_first_and_names_what_to_change(ruined):
    folder, output = ruined
    first, advice, finished, *rest = closing_lines(output)
    (_, start), _, (_, end) = metrics(folder, "val/knn_top1")
    assert first.startswith(f"Worse than the starting weights at step 4: kNN top-1 went from 100.00% to {end:.2f}%")
    assert "adapt=last_blocks" in advice and "optim.lr=0.04" in advice and finished == "Finished at step 4."
    assert "run.checkpoint=best" in rest[-1] and "warning: Worse than the starting weights at step 2" in output
    assert "too short for the collapse alarm, which cannot ring before step 60" in output

    stored = json.loads((folder / "verdict.json").read_text())
    lost = round((start - end) * 60 / 100)
    assert (stored["step"], stored["outcome"], stored["summary"]) == (4, "worse", first)
    assert stored["comparisons"][0]["p_value"] == pytest.approx(stats.binomtest(0, lost).pvalue, rel=1e-9, abs=0)
    assert metrics(folder, "verdict/outcome") == [(2, -1), (4, -1)]


def test_the_best_checkpoint_of_a_ruined_run_is_its_start(ruinable, ruined):
    output = Command("export", f"run.dir={ruined[0]}", "run.checkpoint=best", "out=best.safetensors").wait()
    assert "holds the run's starting weights" in output and "Worse" not in output
    assert_is_the_start(load_file("best.safetensors"), ruinable)


@pytest.mark.parametrize("command", ["export out=a.pt", "embed out=a.npz"])
def test_export_and_embed_warn_and_point_to_the_best(ruined, command):
    output = Command(*command.split(), f"run.dir={ruined[0]}").wait()
    assert "warning: Worse than the starting weights at step 4" in output
    assert "run.checkpoint=best gives the starting weights" in output


def test_an_export_ends_with_the_warning_and_carries_it(ruined):
    output = Command("export", f"run.dir={ruined[0]}", "out=a.pt").wait()
    assert output.splitlines()[-1].startswith("warning: Worse than")
    output = Command("export", "model.weights=a.pt", "out=b.pt").wait()
    assert output.count("warning: Worse than") == 1


def test_the_warning_is_that_of_the_checkpoint_that_is_used(ruined):
    earlier, last = checkpoints(ruined[0])
    assert "at step 2" in read_run(earlier).warnings[0] and "at step 4" in read_run(last).warnings[0]
    (warning,) = read_run(Path(shutil.copytree(last, "copy"))).warnings
    assert warning.startswith("Worse than") and "run.checkpoint" not in warning


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("sharded_ddp", marks=full)])
def test_the_judgement_is_the_same_on_other_ranks_and_after_a_resume(ruinable, ruined, engine):
    train(*ruinable.validated, RUINOUS, "train.stop_at=1", f"distributed={engine}", "distributed.nproc=3", "run.dir=a")
    Path("a").rename("run")
    train(*ruinable.validated, RUINOUS, "run.dir=run", "distributed.nproc=2")
    assert judgements("run") == judgements(ruined[0]) and len(judgements("run")) == 2
    assert_same(read_run(Path("run"), "best").tensors, read_run(ruined[0], "best").tensors)


@slow
def test_it_stops_once_it_is_clearly_worse_until_it_is_told_to_go_on(ruinable, ruined):
    common = [*ruinable.validated, RUINOUS, "run.dir=run"]
    output = train(*common, "monitor.worse=stop", "distributed.nproc=2")
    assert closing_lines(output)[0].startswith("Worse than") and "monitor.worse=warn" in output
    assert status_of("run") == {"state": "stopped", "step": 2, "reason": "monitor.worse"}
    train(*common, "monitor.worse=stop")
    assert status_of("run")["step"] == 2
    train(*common)
    assert judgements("run") == judgements(ruined[0])


@slow
def test_a_run_shorter_than_an_epoch_can_stop_too(ruinable):
    train(*ruinable.validated, RUINOUS, "train.steps=9", "eval.every_steps=null", "monitor.worse=stop", "run.dir=run")
    assert status_of("run") == {"state": "stopped", "step": 2, "reason": "monitor.worse"}


def test_a_harmless_run_is_not_stopped_and_its_export_is_not_warned_of(ruinable):
    output = train(*ruinable.validated, HARMLESS, "monitor.worse=stop", "run.dir=run")
    assert closing_lines(output)[0] == "Finished at step 4." and "No measurable change from the starting" in output
    assert read_run(Path("run")).warnings == []
    assert len({score for _, score in metrics("run", "val/knn_top1")}) == 1
    (of_the_best,) = read_run(Path("run"), "best").warnings
    assert "holds the run's starting weights" in of_the_best


def test_without_validation_images_the_training_labels_judge(ruinable):
    output = train(*ruinable.labelled, RUINOUS, "monitor.knn_images=96", "monitor.health=false", "run.dir=run")
    assert "at step 4: leave-one-out kNN top-1 went from" in closing_lines(output)[0]
    assert closing_lines(output)[0].startswith("Worse") and "on 96 training images" in output
    assert Path("run/checkpoints/best/step-00000000").exists()


def test_a_few_validation_images_do_not_hide_a_ruin(ruinable):
    (train_path,) = [Path(key.partition("=")[2]) for key in ruinable.labelled if key.startswith("data.path=")]
    # No change in five images is significant.
    for folder in sorted(train_path.with_name("val").iterdir())[:5]:
        Path("few", folder.name).mkdir(parents=True)
        shutil.copy(min(folder.iterdir()), Path("few", folder.name))
    first = closing_lines(train(*ruinable.labelled, "data.val_path=few", RUINOUS, "run.dir=run"))[0]
    assert first.startswith("Worse than the starting weights at step 4: leave-one-out kNN")
    assert metrics("run", "health/neighbours_kept")


def test_without_labels_a_ruin_is_called_out_with_its_doubt(ruinable):
    first = closing_lines(train(*ruinable.unlabelled, RUINOUS, "run.dir=ruined"))[0]
    assert first.startswith("Probably worse than the starting weights") and "proves little" in first
    assert [path.name for path in Path("ruined/checkpoints/best").iterdir()] == ["step-00000000"]
    output = train(*ruinable.unlabelled, HARMLESS, "run.dir=harmless")
    assert "No sign of ruin" in output and "proves little" in output


@full
@pytest.mark.parametrize("kind", ["labelled", "unlabelled"])
def test_the_judgement_without_validation_images_is_the_same_on_any_ranks(ruinable, kind):
    common = [*getattr(ruinable, kind), RUINOUS]
    train(*common, "run.dir=whole")
    train(*common, "run.dir=run", "train.stop_at=3", "distributed=fsdp", "distributed.nproc=3")
    train(*common, "run.dir=run", "distributed=sharded_ddp", "distributed.nproc=2")
    assert judgements("run") == judgements("whole") and judgements("run")[-1]["outcome"] == "worse"


@pytest.mark.parametrize(
    "change",
    [
        pytest.param("eval.k=3", marks=slow),
        pytest.param("no record", marks=full),
        pytest.param("damaged record", marks=slow),
    ],
)
def test_a_run_whose_start_does_not_compare_continues_and_says_so(ruinable, change):
    common = [*ruinable.validated, RUINOUS, "monitor.health=false", "run.dir=run"]
    train(*common, "train.stop_at=2")
    if change == "no record":
        Path("run/start.npz").unlink()
    elif change == "damaged record":
        Path("run/start.npz").write_bytes(Path("run/start.npz").read_bytes()[:-40])
    else:
        common.append(change)
    assert "Not tested against the starting weights: the run has no record of step 0" in train(*common)


@full
@pytest.mark.parametrize(
    ("keys", "need"),
    [
        ("eval.every_steps=0", "eval.every_steps above 0"),
        ("monitor.health=false", "monitor.health=true"),
        ("monitor.health=false monitor.projector=false monitor.neighbours=false", "monitor.health=true"),
        ("monitor.images=20", "at least 50 different images"),
    ],
)
def test_a_run_that_measures_nothing_says_what_that_takes(ruinable, keys, need):
    output = train(*ruinable.unlabelled, RUINOUS, *keys.split(), "monitor.worse=stop", "run.dir=run")
    (line,) = [line for line in output.splitlines() if line.startswith("Not tested against the starting weights")]
    assert ("monitor.worse=stop cannot stop this run" in output) == ("monitor.images" not in keys)
    assert need in line and status_of("run")["state"] == "finished"


@slow
def test_steps_that_run_again_and_a_new_start_keep_no_old_judgement(ruinable, ruined):
    shutil.copytree(ruined[0], "run")
    shutil.rmtree(checkpoints("run")[-1])
    train(*ruinable.validated, RUINOUS, "train.stop_at=3", "run.dir=run")
    assert judgements("run") == judgements(ruined[0])[:1]
    for checkpoint in checkpoints("run"):
        shutil.rmtree(checkpoint)
    Path("run/status.json").write_text('{"state": "failed", "step": 3}')
    output = train(*ruinable.validated, HARMLESS, "train.stop_at=1", "run.dir=run")
    assert "Not tested against the starting weights yet" in output and not Path("run/verdict.json").exists()
    assert not list(Path("run/checkpoints").glob("earlier-best-*"))


@slow
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("adapt=full", "optim.lr=0.25 adapt.anchor=8 adapt=last_blocks"),
        ("adapt=last_blocks adapt.blocks=2", "optim.lr=0.25 adapt.anchor=8 adapt.blocks=1"),
        ("adapt=lora adapt.blocks=1 adapt.rank=6", "optim.lr=0.25 adapt.anchor=8 adapt.rank=3"),
    ],
)
def test_the_advice_names_keys_that_work_and_change_less(ruinable, keys, expected):
    overrides = [*ruinable.validated, RUINOUS, "adapt.anchor=2", *keys.split()]
    config = config_of(*overrides)
    assert advice_if_worse(config, build_backbone(config.model, 16)).endswith(f": {expected}")
    assert config_of(*overrides, *expected.split()).adapt != config.adapt


@pytest.mark.parametrize("mode", [pytest.param("last_blocks", marks=full), pytest.param("lora", marks=slow)])
def test_the_best_checkpoint_at_step_0_of_an_adaptation_is_the_plain_start(ruinable, mode):
    keys = [f"adapt={mode}", "train.stop_at=1", "distributed=fsdp", "distributed.nproc=2"]
    assert f"adapt={mode} trains" in train(*ruinable.validated, *keys, "run.dir=run")
    assert_is_the_start(read_run(Path("run"), "best").tensors, ruinable)
