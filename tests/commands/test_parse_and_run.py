"""Each command is a `parse` to a final config and a `run` to a result, and needs no Hydra for either."""

import copy
import dataclasses
import importlib
import pickle
from pathlib import Path

import pytest

from sslrun.commands.train import command as train
from sslrun.commands.train.plan import make_plan
from sslrun.config.arguments import hydra_arguments
from sslrun.config.compose import compose, composing, plain_values
from sslrun.settings import editable_copy, frozen_copy
from tests.support.commands import SMALL, TINY, Command, metrics
from tests.support.objects import config_of

ARGUMENTS = {
    "train": [],
    "check": ["check.images=all"],
    "doctor": [],
    "submit": ["distributed.nproc=2"],
    "pack": ["out=pack"],
    "evaluate": ["model=convnet", "eval=linear"],
    "embed": ["model=convnet"],
    "export": ["model=convnet", "out=backbone.pt"],
}


def values_of(name, arguments):
    command = importlib.import_module(f"sslrun.commands.{name}.command")
    with composing(getattr(command, "DEFAULTS", {})):
        return command, plain_values(compose(name, hydra_arguments(arguments)), []).values


def dataclasses_in(config):
    yield config
    for value in vars(config).values():
        if dataclasses.is_dataclass(value):
            yield from dataclasses_in(value)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_parse_leaves_its_values_alone_and_gives_a_config_that_cannot_be_changed(name):
    command, values = values_of(name, ARGUMENTS[name])
    before = copy.deepcopy(values)
    config = command.parse(values)
    assert values == before and command.parse(values) == config
    # Ranks that are spawned get it as a pickle.
    sections = [*dataclasses_in(config), *dataclasses_in(pickle.loads(pickle.dumps(config)))]
    assert len(sections) > 2
    for section in sections:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(section, dataclasses.fields(section)[0].name, None)


def test_copies_share_nothing_and_refuse_an_unknown_key():
    config = config_of()
    editable = editable_copy(config)
    editable.data.size = 99
    editable.data.mean[0] = 9.0
    assert config == config_of(f"run.dir={config.run.dir}") != editable
    with pytest.raises(TypeError, match="sise"):
        frozen_copy(config.data, sise=99)


def test_keys_that_follow_the_weights_are_settled_in_composing_and_those_of_the_images_in_the_plan(images):
    vit = ["model=vit_tiny", "model.width=64", "model.depth=1"]
    Command("export", *vit, "model.patch_size=8", "data.size=16", "out=vit.safetensors").wait()
    config = config_of(*images, *SMALL, *vit, "loss=supervised", "model.weights=vit.safetensors")
    settled = make_plan(config, 1).config
    assert (config.loss.classes, config.model.patch_size) == (None, 8)
    assert (settled.loss.classes, settled.model.patch_size) == (3, 8)


def test_run_returns_what_the_folder_holds(images):
    _, values = values_of("train", [*images, *TINY, "train.steps=4", "train.stop_at=3", "run.dir=run"])
    run = train.run(train.parse(values))
    assert (run.dir, run.step, run.stopped_by) == (Path("run").absolute(), 3, "train.stop_at")
    assert run.metrics["train/loss"] == metrics("run", "train/loss")[-1][1] != metrics("run", "train/loss")[0][1]
