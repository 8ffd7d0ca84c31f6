import itertools
import signal
from pathlib import Path

import pytest

from sslrun.config import limits
from sslrun.config.command_line import App
from sslrun.errors import UserError

HEADER = "# @package _global_\n"
LEVELS = list(itertools.pairwise(f"level{number}" for number in range(30)))
ENDLESS = {
    "aliases": {"mine": "level0: &level0 [1]\n" + "".join(f"{b}: &{b} [*{a}, *{a}, *{a}]\n" for a, b in LEVELS)},
    "interpolations": {"mine": "level0: x\n" + "".join(f"{b}: ${{{a}}}${{{a}}}\n" for a, b in LEVELS)},
    "defaults": {"mine": "defaults: [level29]", "level0": "seed: 1"}
    | {b: f"defaults: [{a}@one, {a}@two]" for a, b in LEVELS},
    "own alias": {"mine": "seed: &seed [*seed]"},
    "own defaults": {"mine": "defaults: [other]", "other": "defaults: [mine]"},
    "depth": {"mine": "seed: " + "[" * 5000 + "]" * 5000},
}


def run_recipe(files, *arguments):
    Path("configs/recipe").mkdir(parents=True)
    for name, text in files.items():
        Path(f"configs/recipe/{name}.yaml").write_text(HEADER + text)
    jobs = []
    App("train", jobs.append)(["--config-dir", "configs", "recipe=mine", *arguments])
    return jobs


@pytest.mark.parametrize("kind", ENDLESS)
def test_an_endless_config_is_refused(kind, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "LONGEST_READING_S", 1.5)
    with pytest.raises(UserError, match="include themselves") as refusal:
        run_recipe(ENDLESS[kind])
    assert len(str(refusal.value)) < 300


def test_aliases_and_interpolations_in_moderation_are_read(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (job,) = run_recipe(
        {"mine": "views:\n  global_scale: &scale [0.3, 0.9]\n  local_scale: *scale\nseed: ${data.size}"}
    )
    assert (job.values["views"]["local_scale"], job.values["seed"]) == ([0.3, 0.9], 28)


def test_the_timer_does_not_tick_through_a_job():
    timers = []
    App("train", lambda _: timers.append(signal.getitimer(signal.ITIMER_VIRTUAL)))(["hydra.job.name=any"])
    assert timers == [(0, 0)]
