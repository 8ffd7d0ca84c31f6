import os
from pathlib import Path

import pytest

from sslrun.config.command_line import App

SWEEP = ["-m", "seed=1,2"]
IN_A_FILE = ["--config-dir", "configs", "recipe=mine"]
RECIPE = "# @package _global_\nhydra:\n  run:\n    dir: out/seed${seed}\n  sweep:\n    dir: many\n"


def folders_of(arguments):
    jobs = []
    App("train", jobs.append, numbered=("run.dir",), sweeps_in_run_dir=True)(arguments)
    return [os.path.relpath(job.values["run"]["dir"]) for job in jobs]


@pytest.fixture(autouse=True)
def recipe(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("configs/recipe").mkdir(parents=True)
    Path("configs/recipe/mine.yaml").write_text(RECIPE)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["hydra.run.dir=my run (1)"], ["my run (1)"]),
        ([*IN_A_FILE, "seed=7"], ["out/seed7"]),
        (["hydra.run.dir=here", "run.dir=${hydra:runtime.output_dir}"], ["here"]),
        ([*SWEEP, "hydra.sweep.dir=sweep"], ["sweep/0", "sweep/1"]),
        ([*SWEEP, *IN_A_FILE], ["many/0", "many/1"]),
        ([*SWEEP, "hydra.sweep.dir=s", "hydra.sweep.subdir=${hydra.job.override_dirname}"], ["s/seed=1", "s/seed=2"]),
        ([*SWEEP, "run.dir=ours"], ["ours/0", "ours/1"]),
    ],
)
def test_hydras_keys_place_the_runs(arguments, expected, capfd):
    assert folders_of(arguments) == expected
    assert "warning" not in capfd.readouterr().err
    assert set(os.listdir()) == {"configs", Path(expected[0]).parts[0]}


def test_run_dir_wins_and_says_so(capfd):
    assert folders_of(["hydra.run.dir=theirs", "run.dir=ours"]) == ["ours"]
    assert "both run.dir and hydra.run.dir are set" in capfd.readouterr().err
