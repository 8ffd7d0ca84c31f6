import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from sslrun.config.arguments import hydra_arguments
from sslrun.config.command_line import App
from sslrun.config.compose import compose_config
from sslrun.config.diff import changed_settings
from sslrun.config.parse import parse_config
from sslrun.config.schema import to_yaml
from tests.support.commands import ROOT, Command

FOLDER = ["data=folder", "data.path=x"]


def random_texts(count):
    chance = random.Random(0)
    alphabet = [*"a1 .,:=\\'\"()[]{}$%#~?é猫/", "${", "null", "1e3"]
    return ["".join(chance.choices(alphabet, k=chance.randint(1, 6))) for _ in range(count)]


def test_the_method_brings_its_papers_views_and_optimizer_for_the_image_size():
    large, small = compose_config(*FOLDER, "train.batch_size=4096"), compose_config(*FOLDER, "data.size=32")
    assert (large.optim.name, large.optim.lr, large.views.global_scale, large.views.blur_p) == (
        "lars",
        4.8,
        [0.08, 1],
        [0.5],
    )
    assert (small.optim.name, small.views.blur_p) == ("adamw", [0])


def test_overrides_win_over_a_recipe_and_the_rate_is_used_as_given():
    overrides = [
        "data.path=x",
        "model=resnet18",
        "optim=sgd",
        "optim.lr=0.5",
        "train.batch_size=512",
        "views.blur_p=0.3",
    ]
    config = compose_config("recipe=simclr_cifar10_cpu", *overrides)
    assert (config.data.size, config.loss.temperature, config.model.name) == (32, 0.2, "resnet18")
    assert (config.optim.name, config.optim.lr, config.views.blur_p) == ("sgd", 0.5, [0.3])


@pytest.mark.parametrize(
    "choice",
    sorted(
        f"{p.parent.name}={p.stem}" for p in ROOT.glob("configs/*/*.yaml") if p.parent.name not in ("cluster", "eval")
    ),
)
def test_every_option_composes_and_reads_back(choice):
    needed = ["data.path=x"] if choice.startswith(("recipe", "data=")) and choice != "data=demo" else []
    needed += ["data.dataset=cifar10"] if choice == "data=torchvision" else []
    needed += ["model.arch=resnet18"] if choice in ("model=timm", "model=torchvision") else []
    needed += ["model.weights=pretrained", "model=resnet18"] if choice.startswith("adapt=") else []
    needed += ["teacher.weights=teacher.pth", "teacher.heads=2"] if choice == "loss=distill" else []
    config = compose_config(choice, *needed)
    assert parse_config(OmegaConf.to_container(OmegaConf.create(to_yaml(config.stored())), resolve=True)) == config


def test_a_key_that_a_checkpoint_predates_counts_as_its_default():
    before = compose_config().stored()
    del before["views"]["flip_p"]
    assert changed_settings(before, compose_config()) == []
    assert changed_settings(before, compose_config("views.flip_p=0")) == ["views.flip_p: 0.5 before, 0.0 now"]


def test_any_path_reaches_hydra_as_typed():
    for text in random_texts(400):
        if text != "null" and text[0] != "~" and not (len(text) > 1 and text[0] == text[-1] in "'\""):
            assert OverridesParser.create().parse_override(hydra_arguments([f"data.path={text}"])[-1]).value() == text


def test_any_text_survives_the_stored_config():
    values = {str(number): text for number, text in enumerate(random_texts(400))}
    assert OmegaConf.to_container(OmegaConf.create(to_yaml(values)), resolve=True) == values


def test_a_number_in_quotes_is_that_number():
    quoted = compose_config("data.size='32'", "optim.lr='1e-3'", "run.dir=x")
    assert quoted == compose_config("data.size=32", "optim.lr=1e-3", "run.dir=x")


@pytest.mark.parametrize("start", ["", "\ufeff", "---\r\n", "# Vögel\r\n\r\n"])
def test_a_recipe_as_people_save_it(start):
    Path("mine/recipe").mkdir(parents=True)
    Path("mine/recipe/own.yaml").write_text(start + "# @package _global_\r\ntrain:\r\n  epochs: 77\r\n", "utf-8")
    output = Command("train", "recipe=own", "--config-dir", "mine", "--cfg", "job", "seed=5").wait()
    assert (OmegaConf.create(output).train.epochs, OmegaConf.create(output).seed) == (77, 5)


def test_a_single_run_is_composed_once():
    load, jobs = ConfigLoaderImpl.load_configuration, []
    with mock.patch.object(ConfigLoaderImpl, "load_configuration", autospec=True, side_effect=load) as counted:
        App("train", jobs.append)(["seed=5"])
    assert [job.values["seed"] for job in jobs] == [5] and counted.call_count == 1


@pytest.mark.parametrize(
    ("arguments", "seeds"),
    [
        ("-m seed=5", [5]),
        ("hydra.mode=MULTIRUN seed=5,6", [5, 6]),
        ("recipe=sweep", [1, 2]),
        ("recipe=sweep seed=5,6", [5, 6]),
    ],
)
def test_a_sweep_is_asked_for_by_flag_key_or_recipe(arguments, seeds):
    Path("mine/recipe").mkdir(parents=True)
    recipe = "# @package _global_\nhydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}\n"
    Path("mine/recipe/sweep.yaml").write_text(recipe)
    jobs = []
    App("train", jobs.append, numbered=("run.dir",))([*arguments.split(), "run.dir=sweep", "--config-dir", "mine"])
    expected = [(seed, f"sweep/{job}") for job, seed in enumerate(seeds)]
    assert [(job.values["seed"], job.values["run"]["dir"]) for job in jobs] == expected


@pytest.mark.parametrize(
    ("arguments", "expected"), [("--help", "submit"), ("train --help", "batch_size"), ("submit --help", "partition")]
)
def test_help_does_not_import_torch(arguments, expected):
    command = [sys.executable, "-X", "importtime", "-m", "sslrun", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert expected in result.stdout and " torch" not in result.stderr and " sslrun.errors" in result.stderr
