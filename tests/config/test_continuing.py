"""A run keeps the values that it began with when sslrun's own files have changed, and only then."""

import copy
import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from sslrun.checkpoint.manifest import folder_name, write_manifest
from sslrun.config.command_line import App
from sslrun.config.compose import compose_config
from sslrun.config.continuing import begun_with
from sslrun.config.diff import changed_settings
from sslrun.config.parse import SECTIONS, parse_config
from sslrun.config.schema import to_yaml
from sslrun.settings import setting
from sslrun.training.config import TrainConfig
from tests.support.commands import metrics, train

RECIPE = ("recipe=dino_imagenet_vit_small", "data.path=images", "run.dir=run")
OWN_RECIPE = ("recipe=mine", "data.path=images", "run.dir=run", "hydra.searchpath=['file://configs']")


def store(config):
    folder = Path("run/checkpoints", folder_name(1))
    folder.mkdir(parents=True, exist_ok=True)
    write_manifest(folder, {"config": config})
    return config


def begin_earlier(*arguments):
    """Store the config as a release would have, in which the recipe had other values and lacked a key."""
    stored = compose_config(*arguments).stored()
    stored["optim"]["weight_decay"] = 0.01
    stored["optim"]["base_lr"] /= 2
    stored["optim"]["lr"] /= 2
    del stored["optim"]["clip_norm"]
    del stored["train"]["defaults"]
    return store(stored)


def test_a_run_that_a_release_began_from_a_recipe_that_has_changed_continues_as_it_would_have():
    """That commit took step 1 of the stored run, and gave the losses up to step 4. Never regenerate them."""
    shutil.copytree(Path(__file__).parent / "begun_by_3fa6274", ".", dirs_exist_ok=True)
    release = json.loads(Path("continued.json").read_text())
    assert compose_config(*release["arguments"]).loss.shared_head  # The release had two heads.
    for step in (2, 4):  # The second time, the checkpoint is this version's.
        train(*release["arguments"], "run.dir=run", f"train.stop_at={step}")
    losses = [loss for _, loss in metrics("run", "train/loss")]
    assert losses == pytest.approx(release["losses"][1:], abs=1e-9, rel=0)


def test_an_earlier_run_keeps_its_values_at_every_continuation(caplog):
    stored = begin_earlier(*RECIPE)
    for _ in range(2):
        config = compose_config(*RECIPE)
        assert changed_settings(stored, config) == [] and config.optim.clip_norm is None
        store(config.stored())
    assert "keeps its own: optim.base_lr=0.00025 optim.weight_decay=0.01 optim.clip_norm=null\n" in caplog.text


@pytest.mark.parametrize(("source", "is_told"), [("folder", False), ("filelist", True)])
def test_the_former_way_of_reading_lists_is_kept_and_mentioned_only_for_a_list(caplog, source, is_told):
    keys = ["run.dir=run", f"data={source}", "data.path=images"]
    stored = compose_config(*keys).stored()
    stored["train"]["defaults"] = None
    del stored["data"]["repeated_rows"]
    store(stored)
    assert compose_config(*keys).data.repeated_rows == "keep"
    assert ("data.repeated_rows=keep" in caplog.text) == is_told


def test_what_the_user_types_stands_and_what_follows_from_it_follows():
    stored = begin_earlier(*RECIPE, "seed=3")
    config = compose_config(*RECIPE, "optim.weight_decay=0.04", "train.batch_size=1024")
    assert changed_settings(stored, config) == [
        "optim.lr: 0.0005 before, 0.001 now",
        "optim.weight_decay: 0.01 before, 0.04 now",
        "train.batch_size: 512 before, 1024 now",
        "seed: 3 before, 0 now",
    ]


def test_a_users_file_stands_even_on_top_of_a_recipe_and_with_the_recipes_value():
    file = Path("configs/recipe/mine.yaml")
    file.parent.mkdir(parents=True)
    text = "\ufeff# @package _global_\ndefaults: [dino_imagenet_vit_small, _self_]\ntrain: {epochs: %d}\n"
    file.write_text(text % 7, encoding="utf-8")
    stored = begin_earlier(*OWN_RECIPE)
    assert changed_settings(stored, compose_config(*OWN_RECIPE)) == []
    file.write_text(text % 100, encoding="utf-8")
    assert changed_settings(stored, compose_config(*OWN_RECIPE)) == ["train.epochs: 7 before, 100 now"]


@pytest.mark.parametrize(
    ("choice", "change"),
    [("optim=sgd", "optim.name: adamw before, sgd now"), ("loss=byol", "loss.name: simclr before, byol now")],
)
def test_another_option_is_a_change(choice, change):
    stored = begin_earlier("run.dir=run", "optim.lr=0.1")
    assert change in changed_settings(stored, compose_config("run.dir=run", choice))


@pytest.mark.parametrize("choice", ["optim=dino", "optim=mine"])
def test_a_chosen_file_that_has_changed_its_optimizer_since_is_no_change(choice):
    file = Path("configs/optim/mine.yaml")
    file.parent.mkdir(parents=True)
    file.write_text("defaults: [dino]")
    common = ["data=folder", "loss=dino", "model=resnet50", *OWN_RECIPE[1:]]
    stored = begin_earlier(*common, "optim.name=adamw")
    assert changed_settings(stored, compose_config(*common, choice)) == []


@pytest.mark.parametrize("checksum", [{}, {"defaults": "0123456789ab"}])
def test_a_job_that_was_queued_before_an_upgrade_continues_under_the_command_that_submitted_it(checksum):
    queued = begin_earlier(*RECIPE)
    shutil.rmtree("run")
    queued["train"] |= checksum
    Path("job.yaml").write_text(to_yaml(queued))
    begun = []
    App("train", begun.append)(["--config-path", str(Path.cwd()), "--config-name", "job"])
    stored = store(parse_config(begun[0].values).stored())
    assert changed_settings(stored, compose_config(*RECIPE)) == []


def test_under_the_same_defaults_an_override_that_is_left_out_is_a_change():
    stored = store(compose_config(*RECIPE, "train.epochs=7").stored())
    assert changed_settings(stored, compose_config(*RECIPE)) == ["train.epochs: 7 before, 100 now"]


def test_a_key_whose_default_is_new_behaviour_gives_an_earlier_run_its_former_value(monkeypatch):
    @dataclasses.dataclass
    class Later(TrainConfig):
        shuffle: bool = setting("", True, former=False)

    stored = compose_config().stored()
    values = copy.deepcopy(stored)
    monkeypatch.setitem(SECTIONS, "train", Later)
    assert begun_with(values, stored, shipped=(), users=())["train.shuffle"] is False
    assert "train.shuffle" not in begun_with(values, stored, shipped=(), users=["train.shuffle"])
