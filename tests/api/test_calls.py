"""`sslrun.train`, `evaluate`, `embed` and `export`, against the command line."""

import concurrent.futures
import io
import json
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from PIL import Image
from torchvision.datasets import ImageFolder

import sslrun
from sslrun.api.default_folder import claimed
from sslrun.api.request import Request, dotted_keys
from sslrun.api.values import compose_request
from sslrun.config.compose import compose_config
from sslrun.config.parse import parse_config
from sslrun.methods.dino import DINO
from tests.support.commands import ROOT, TINY, Command, difference, metrics, refused, train, with_sslrun
from tests.support.images import texture

SHORT = [*TINY, "train.steps=4"]


@pytest.fixture(scope="module")
def sets(images):
    train_path, val_path = (override.partition("=")[2] for override in images[1:])
    return {"dataset": ImageFolder(train_path), "val_dataset": ImageFolder(val_path)}


@pytest.fixture(scope="module")
def reference(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference") / "run"
    train(*SHORT, *images, f"run.dir={folder}")
    return folder


def test_importing_sslrun_imports_no_torch_and_nothing_shadows_the_functions():
    program = """
import importlib, inspect, pkgutil, sys, sslrun
assert "torch" not in sys.modules and issubclass(sslrun.UserError, sslrun.RunError)
assert not {"train", "evaluate", "embed", "export", "load"} & {m.name for m in pkgutil.iter_modules(sslrun.__path__)}
"""
    subprocess.run([sys.executable, "-c", program], env=with_sslrun(), check=True)


def test_a_dataset_trains_as_its_folder_does_and_resumes(sets, reference, capsys):
    stopped = sslrun.train(*SHORT, "run.dir=run", "train.stop_at=2", **sets)
    assert (stopped.dir, stopped.step, stopped.stopped_by) == (Path("run").resolve(), 2, "train.stop_at")
    with pytest.raises(sslrun.UserError, match="the training images are not the same"):
        sslrun.train(*SHORT, "run.dir=run", dataset=sets["dataset"].samples[::-1])
    assert "sslrun.train(..., dataset=...)" in refused(*SHORT, "run.dir=run")
    run = sslrun.train(*SHORT, "run.dir=run", **sets)
    assert difference(run.dir, reference) == 0
    for key in ("train/loss", "val/knn_top1"):
        assert run.metrics[key] == metrics(reference, key)[-1][1]
    output = capsys.readouterr().out
    assert "Continuing from step 2" in output and f"sslrun.evaluate('run.dir={run.dir}'" in output
    assert "with dataset=" in refused("run.dir=run", command="evaluate")


@pytest.mark.slow
@pytest.mark.parametrize("keys", [["distributed.nproc=2"], ["data.cache_mb=0", "data.workers=2"]])
def test_large_jpegs_train_as_in_a_folder_on_ranks_and_workers(keys):
    for index in range(24):
        Path(f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(texture(120, 160, index)).save(f"photos/{index % 2}/{index:02}.jpg")
    train(*SHORT, *keys, "data=folder", "data.path=photos", "run.dir=folder")
    sslrun.train(*SHORT, *keys, "run.dir=dataset", dataset=ImageFolder("photos"))
    assert difference("folder", "dataset") == 0


def test_evaluate_embed_and_export_return_what_the_commands_write(sets, reference):
    run = f"run.dir={reference}"
    scores = sslrun.evaluate(run, config={"eval": {"name": "knn", "k": 5}}, **sets)
    arrays = sslrun.embed(run, dataset=sets["dataset"])
    assert not os.listdir()
    Command("evaluate", run, "eval.k=5", "out=scores.json").wait()
    Command("embed", run, "out=features.npz").wait()
    assert scores | {"config": None} == json.loads(Path("scores.json").read_text()) | {"config": None}
    with np.load("features.npz") as expected:
        assert {name: array.tolist() for name, array in arrays.items()} == {n: a.tolist() for n, a in expected.items()}
    backbone, preprocess = sslrun.load(sslrun.export(run, config={"out": Path("a ${b}.safetensors")}))
    features = backbone(preprocess(arrays["paths"][0])[None])[0]
    assert features.tolist() == pytest.approx(arrays["features"][0].tolist(), abs=1e-4)
    assert Path("a ${b}.safetensors").exists()


@pytest.mark.slow
def test_fine_tuning_on_a_dataset_stops_and_continues(sets, reference):
    keys = [f"run.dir={reference}", "eval=finetune", "train.batch_size=12", "train.steps=3"]
    assert sslrun.evaluate(*keys, "train.stop_at=1", **sets) is None
    scores = sslrun.evaluate(*keys, **sets)
    assert difference(scores["dir"], sslrun.evaluate(*keys, "eval.dir=folder", "out=folder.json")["dir"]) == 0
    assert scores["top1"] == json.loads(Path("folder.json").read_text())["top1"]


@pytest.mark.slow
def test_fine_tunings_on_two_datasets_of_one_length_get_two_folders(sets, reference):
    keys = [f"run.dir={reference}", "eval=finetune", "train.batch_size=12", "train.steps=1"]
    first = sslrun.evaluate(*keys, **sets)
    second = sslrun.evaluate(*keys, dataset=sets["dataset"].samples[::-1], val_dataset=sets["val_dataset"])
    assert first["dir"] != second["dir"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_bars_that_leave_no_thread(sets, monkeypatch):
    monkeypatch.setattr(sys, "stdout", Terminal())
    threads = threading.enumerate()
    sslrun.train(*SHORT, "run.dir=run", dataset=sets["dataset"])
    output = sys.stdout.getvalue()
    assert "| step 0/4" in output and "Reading dataset" in output and "Finished at step 4" in output
    assert "\nstep 4/4" not in output and '"postfix"' not in output
    assert threading.enumerate() == threads


def state_of_the_caller():
    logger = logging.getLogger("sslrun")
    return [
        torch.get_num_threads(),
        threading.enumerate(),
        [signal.getsignal(number) for number in signal.valid_signals()],
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
        [logger.level, logger.propagate, list(logger.handlers), list(logging.root.handlers)],
        [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()],
        dict(os.environ),
        GlobalHydra.instance().hydra,
        len(os.listdir("/proc/self/fd")),
    ]


def test_the_callers_state_neither_changes_nor_alters_the_training(sets, reference, tmp_path):
    (tmp_path / "own.yaml").write_text("steps: 4\nssl: {train: {steps: '${steps}'}, run: {dir: run}}")
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    try:
        with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"), torch.inference_mode():
            before = state_of_the_caller()
            with torch.autocast("cpu"):
                sslrun.train(*TINY, config=hydra.compose("own").ssl, **sets)
            assert state_of_the_caller() == before
            assert hydra.compose("own").steps == 4
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
    assert difference("run", reference) == 0


@pytest.mark.slow
def test_a_caller_with_another_default_device_gets_a_new_interpreter(sets, reference):
    with torch.device("meta"):
        sslrun.train(*SHORT, "run.dir=run", **sets)
    assert difference("run", reference) == 0


def train_with_sigchld_ignored(sets):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    return sslrun.train(*SHORT, "run.dir=run", **sets).dir


@pytest.mark.slow
def test_the_caller_may_be_a_pools_worker_and_ignore_sigchld(sets, reference):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        folder = pool.apply_async(train_with_sigchld_ignored, [sets]).get(timeout=180)
    assert difference(folder, reference) == 0


def test_a_default_folder_that_is_taken_gives_way_to_a_later_one():
    taken = Path("runs/2020-01-01_00-00-00").absolute()
    with claimed(taken) as first, claimed(taken) as second:
        assert first == taken and second.is_dir() and second.name > first.name
    assert not os.listdir()


@pytest.mark.slow
def test_calls_that_start_together_get_a_folder_each(sets):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(sslrun.train, *SHORT, f"seed={seed}", **sets) for seed in (1, 2)]
    assert [OmegaConf.load(call.result().dir / "config.yaml").seed for call in calls] == [1, 2]


def config_of_call(*overrides, config=None, dataset=None):
    request = Request("train", ["run.dir=run", *overrides], dotted_keys(config), dataset, None, Path(), 0)
    return parse_config(compose_request(request, {}).values)


@pytest.mark.parametrize(
    ("overrides", "config", "typed"),
    [
        ([], {"loss": "dino"}, ["loss=dino"]),
        ([], {"loss": {"name": "byol", "momentum": 0.9}}, ["loss=byol", "loss.momentum=0.9"]),
        ([], {"model": {"name": "vit_mini"}, "data.size": np.int64(96)}, ["model=vit_mini", "data.size=96"]),
        ([], {"views": {"global_scale": (0.5, 1)}}, ["views.global_scale=[0.5,1]"]),
        (["loss=byol", "seed=2"], {"loss": {"name": "dino"}, "seed": 1}, ["loss=byol", "seed=2"]),
    ],
)
def test_a_dict_means_what_the_overrides_do(overrides, config, typed):
    assert config_of_call(*overrides, config=config) == compose_config("run.dir=run", *typed)


def test_a_dataset_gets_the_defaults_of_a_folder():
    expected = compose_config("run.dir=run", "data=folder", "data.path=a")
    assert config_of_call(dataset=[]) == expected.with_keys({"data.name": "python", "data.path": None})


def test_a_stored_config_is_taken_as_it_is(reference):
    stored = OmegaConf.load(reference / "config.yaml")
    assert config_of_call(config=stored) == parse_config(OmegaConf.to_container(stored)).with_keys(
        {"run.dir": os.path.abspath("run")}
    )


def test_a_subclass_starts_from_its_parents_yaml():
    class Mine(DINO):
        pass

    config = config_of_call(config={"loss": Mine})
    assert config.with_keys({"loss.name": "dino"}) == compose_config("run.dir=run", "loss=dino")
    assert config.loss.name.endswith(".Mine")


def test_a_config_dir_adds_options(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/example")
    folder = str(ROOT / "docs/example/configs")
    config = config_of_call("model=patchnet", "--config-dir", folder, config={"loss": {"name": "align_uniform"}})
    assert (config.model.name, config.loss.uniformity_weight) == ("mylab.PatchNet", 1)
    del sys.modules["mylab"]  # A later test's command, which is forked from here, must not find it.


@pytest.mark.parametrize(
    ("overrides", "arguments", "complaint"),
    [
        ([["seed=1"]], {}, "one is a list"),
        (["--multirun"], {}, "for the command line"),
        (["loss=dinno"], {}, "Did you mean dino"),
        ([], {"config": {"train": {"epoch": 1}}}, "Did you mean train.epochs"),
        ([], {"config": {"seed": object()}}, "holds a object for seed"),
        ([], {"config": OmegaConf.create({"seed": "${missing}"})}, "cannot be resolved"),
        (["data.path=photos"], {"dataset": []}, "both name the training images"),
        ([], {"val_dataset": []}, "Add dataset="),
        ([], {"dataset": [texture(8, 8), 7]}, r"dataset\[1\] gives an image of type int"),
        ([], {"config": {"data": {"mean": {"red": 1}}}}, "cannot set data.mean.red"),
        ([], {"dataset": ["missing.png"]}, "dataset= takes the place of data.path"),
        (["loss=__main__.Missing"], {}, "Define it before the call"),
    ],
)
def test_bad_input_raises_a_user_error_and_leaves_nothing(overrides, arguments, complaint):
    with pytest.raises(sslrun.UserError, match=complaint):
        sslrun.train(*overrides, **arguments)
    assert not os.listdir()
