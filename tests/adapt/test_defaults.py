"""Which keys an adaptation sets, and which it leaves to the user."""

import dataclasses
import operator
from pathlib import Path

import pytest
import yaml
from safetensors.torch import save_file

import sslrun
from sslrun.adapt import defaults
from sslrun.commands.train.plan import make_plan
from sslrun.config.compose import compose_config
from sslrun.models.build import build_backbone
from tests.support.commands import SMALL, Command, refused, status_of, train
from tests.support.starts import start

FOLDER = ["data=folder", "data.path=photos", "data.size=16"]


def adapting(*overrides):
    *_, weights = start("convnet")
    return compose_config(*FOLDER, "model=convnet", "model.width=4", weights, *overrides)


@pytest.mark.parametrize("keys", ["adapt=none", "loss=supervised"])
def test_these_keep_the_defaults_for_random_weights(keys):
    config = adapting(keys)
    from_scratch = compose_config(*FOLDER, keys)
    assert config.adapt.name == from_scratch.adapt.name == "none"
    assert dataclasses.replace(config, model=None, run=None) == dataclasses.replace(from_scratch, model=None, run=None)


def test_a_typed_key_wins_even_if_it_has_the_methods_default():
    assert (adapting().optim.weight_decay, adapting().train.batch_size) == (0, 32)
    config = adapting("optim.weight_decay=0.05", "train.batch_size=256", "train.epochs=100", "loss.hidden_dim=512")
    assert (config.optim.weight_decay, config.train.batch_size, config.loss.projector) == (0.05, 256, True)
    assert config.adapt.bounded_steps(7) == 7


def test_a_chosen_optimizer_keeps_its_rate():
    assert adapting("optim=sgd", "train.batch_size=256").optim == compose_config(*FOLDER, "optim=sgd").optim


@pytest.mark.parametrize(
    ("network", "keys", "warning"),
    [
        ("vit", "", None),
        ("vit", "adapt=lora", None),
        ("vit", "adapt=none", None),
        ("convnet", "train.batch_size=16", None),
        ("convnet", "optim.lr=1e-3", None),
        ("vit", "optim.lr=1e-3", "adamw at 0.001, where the default is adamw at 7e-05"),
        ("vit", "optim=simclr", "adamw at 0.0013, where"),
        ("convnet", "optim=sgd", "sgd at 0.0037, where the default is adamw at 0.0005"),
    ],
)
def test_a_rate_for_random_weights_gets_a_warning(images, network, keys, warning):
    config = compose_config(*images, *SMALL, *start(network), "train.batch_size=16", *keys.split())
    found = [text for text in make_plan(config, 1).warnings if "can ruin" in text]
    assert [warning in text for text in found] == ([True] if warning else [])


def test_a_recipes_keys_win_in_a_sweep_too(images):
    Path("mine/recipe").mkdir(parents=True)
    Path("mine/recipe/decay.yaml").write_text("# @package _global_\noptim:\n  weight_decay: 0.05\n")
    keys = [*images, *SMALL, *start("convnet"), "train.steps=1", "eval.every_steps=0", "recipe=decay"]
    output = train(*keys, "adapt=auto,none", "run.dir=sweep", "--multirun", "--config-dir", "mine")
    adapted, plain = (yaml.safe_load(Path(f"sweep/{job}/config.yaml").read_text()) for job in (0, 1))
    assert adapted["optim"]["weight_decay"] == 0.05 and adapted["optim"]["lr"] < plain["optim"]["lr"] / 2
    assert output.count("adapt=full trains the whole backbone ") == 1


def test_a_call_from_python_adapts_and_its_keys_win(images):
    keys = [*images, *SMALL, *start("convnet"), "eval.every_steps=0", "run.dir=run"]
    run = sslrun.train(*keys, config={"adapt": "lora", "optim": {"weight_decay": 0.05}, "train": {"steps": 1}})
    stored = yaml.safe_load((run.dir / "config.yaml").read_text())
    assert (stored["adapt"]["name"], stored["optim"]["weight_decay"]) == ("lora", 0.05)


@pytest.mark.parametrize(("bound", "steps"), [("adapt.least_steps=61", 61), ("adapt.most_steps=3", 3)])
def test_the_schedule_is_bounded_for_few_and_for_many_images(images, bound, steps):
    train(*images, *SMALL, *start("convnet"), bound, "eval.every_steps=0", "run.dir=run")
    assert status_of("run") == {"state": "finished", "step": steps, "reason": None}


@pytest.mark.parametrize(
    ("network", "name"), [("vit", "last_blocks"), ("convnet", "full"), ("timm_vit", "last_blocks")]
)
def test_auto_follows_the_architecture(network, name):
    assert compose_config(*FOLDER, *start(network)).adapt.name == name


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["ghostnet_050", "dla34"])
def test_a_model_of_timm_without_stochastic_depth_or_blocks_adapts(images, arch):
    model = ["model=timm", f"model.arch={arch}"]
    save_file(build_backbone(compose_config(*model).model, 32).plain().state_dict(), "w.safetensors")
    keys = [*images, *SMALL, "data.size=32", "train.steps=1", "eval.every_steps=0", "model.weights=w.safetensors"]
    assert "adapt=full trains" in train(*keys, *model, "run.dir=run")


def test_the_printed_config_is_the_one_that_would_run():
    output = Command("train", *FOLDER, start("convnet")[-1], "--cfg", "job", "--resolve").wait()
    printed = yaml.safe_load(output)
    assert (printed["model"]["width"], printed["adapt"]["name"], printed["optim"]["name"]) == (4, "full", "adamw")


def test_a_users_file_of_the_group_wins():
    Path("mine/adapt").mkdir(parents=True)
    Path("mine/adapt/gentle.yaml").write_text("name: lora\nleast_steps: 3\n")
    config = adapting("adapt=gentle", f"hydra.searchpath=['file://{Path('mine').absolute()}']")
    assert (config.adapt.name, config.adapt.least_steps) == ("lora", 3)


def with_other_defaults():
    defaults._COMMON |= {"optim.warmup_fraction": 0.5, "optim.weight_decay": 0.1}


def test_a_stopped_run_keeps_its_defaults_and_what_it_trains(images):
    keys = [*images, *SMALL, *start("convnet"), "train.steps=4", "eval.every_steps=0", "run.dir=run"]
    train(*keys, "train.stop_at=2")
    assert "give this run as model.weights" in refused(*keys, "adapt.anchor=0", "run.accept_changes=true")
    train(*keys, before=with_other_defaults)
    assert status_of("run")["state"] == "finished"
    assert yaml.safe_load(Path("run/config.yaml").read_text())["optim"]["weight_decay"] == 0


def test_every_default_of_a_method_is_one_of_its_keys():
    for method, keys in defaults._OF_METHOD.items():
        config = compose_config(*FOLDER, f"loss={method}", *start("vit")[-6:])
        assert {key: operator.attrgetter(key)(config) for key in keys} == keys
