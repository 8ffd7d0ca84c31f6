"""A training's model and input follow `model.weights`, and never override what the user has chosen."""

import dataclasses
import json
import os
from pathlib import Path

import pytest
import torch

from sslrun.config.compose import compose_config
from sslrun.config.from_weights import follow_weights
from sslrun.errors import UserError
from sslrun.models.config import ViTConfig
from sslrun.models.vit import VisionTransformer
from tests.support.commands import SMALL, Command, checkpoints, difference, free_port, refused, saved_state, train
from tests.support.published import DINOV3, TIMM_VIT, timm_folder

DINOV2 = {"model_type": "dinov2", "hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
TIMM_DINOV3 = ["model=timm", f"model.arch={DINOV3}", *(f"model.options.{k}={v}" for k, v in TIMM_VIT.items())]


@pytest.fixture
def folder():
    """Composing reads no tensors, so the JSON files are enough."""
    Path("w").mkdir()
    Path("w/config.json").write_text(json.dumps(DINOV2))
    Path("w/preprocessor_config.json").write_text(json.dumps({"size": 224, "image_mean": 0.5, "image_std": 0.25}))
    return ["model.weights=w", "adapt=none"]


@pytest.mark.parametrize("choice", ["loss=simclr", "loss=dinov2", "loss=mae", "loss=dinov2 model=vit_small"])
def test_no_default_of_a_method_contradicts_the_weights(folder, choice):
    config = compose_config(*folder, *choice.split())
    model = config.model
    assert (model.token_width, model.depth, model.heads, model.patch_size) == (384, 12, 6, 14)
    assert (model.registers, model.layer_scale, model.sincos, model.position_grid) == (0, 1.0, False, 37)
    assert (config.data.size, config.data.mean, config.data.std) == (28, [0.5] * 3, [0.25] * 3)


def test_the_users_keys_stand(folder):
    keys = [
        "model.pooling=mean",
        "model.position_antialias=true",
        "model.drop_path=0.1",
        "data.std=[0.229,0.224,0.225]",
    ]
    config = compose_config(*folder, *keys, "data.size=64")
    assert (config.model.pooling, config.model.position_antialias, config.model.drop_path) == ("mean", True, 0.1)
    assert (config.data.size, config.data.mean, config.data.std) == (64, [0.5] * 3, [0.229, 0.224, 0.225])
    assert compose_config(*folder, "model=vit_base").model.token_width == 768


def test_the_pooling_of_a_users_model_file_stands_and_that_of_a_method_yields():
    file = Path("configs/model/mine.yaml")
    file.parent.mkdir(parents=True)
    file.write_text("defaults: [vit_tiny, _self_]\npooling: mean")
    train(*SMALL, "run.dir=w", "model=vit_tiny", "model.depth=1", "model.patch_size=8", "train.steps=1")
    common = ["model.weights=w", "adapt=none", "hydra.searchpath=['file://configs']"]
    assert compose_config(*common, "model=mine").model.pooling == "mean"
    assert compose_config(*common, "model=vit_tiny", "loss=ijepa").model.pooling == "class"


def test_local_views_are_whole_patches(folder):
    arguments = [*folder, "loss=dino", "data=folder", "data.path=images"]
    assert compose_config(*arguments).views.sizes(224)[-1] == 98
    assert compose_config(*arguments, "views.local_size=96").views.sizes(224)[-1] == 96


def test_text_in_a_config_is_not_interpolated():
    timm_folder("w", "test_resnet")
    config = json.loads(Path("w/config.json").read_text()) | {"model_args": {"stem_type": "${oc.env:HOME}"}}
    Path("w/config.json").write_text(json.dumps(config))
    assert compose_config("model=timm", "model.weights=w").model.options["stem_type"] == "${oc.env:HOME}"


def test_timms_vits_become_ours_for_a_method_that_masks():
    timm_folder("w", DINOV3, **TIMM_VIT)
    assert compose_config("model.weights=w", "loss=dino").model.name == "timm"
    for source in (["model.weights=w"], TIMM_DINOV3):
        model = compose_config(*source, "loss=dinov2").model
        assert (model.token_width, model.heads, model.rope_base, model.swiglu) == (32, 2, 100, True)
    with pytest.raises(UserError, match="masks patches"):
        compose_config("model=timm", "model.arch=test_resnet", "loss=dinov2")


def save_vit(path, **keys):
    config = ViTConfig("vit_tiny", **{"depth": 1, "patch_size": 4} | keys)
    torch.save(VisionTransformer(config, 32).state_dict(), path)


@pytest.mark.slow
def test_a_run_or_an_export_is_enough(images):
    arguments = [*images, *SMALL, "train.steps=1", "eval.every_steps=0", "adapt=none"]
    keys = ["model=vit_tiny", "model.width=32", "model.heads=4", "model.depth=1", "model.norm_eps=0.01"]
    train(*arguments, *keys, "loss.hidden_dim=16", "data.mean=[0,0,0]", "run.dir=first")
    Command("export", "run.dir=first", "out=first.safetensors").wait(0)
    for source in ("first", "first.safetensors"):
        config = compose_config(f"model.weights={source}", "loss=dinov2", "data=folder", "data.path=images")
        assert (config.model.heads, config.model.norm_eps, config.model.registers) == (4, 0.01, 0)
        assert (config.data.size, config.data.mean) == (16, [0, 0, 0])


@pytest.mark.slow
def test_a_continued_run_needs_no_weights_and_still_refuses_changes(images):
    save_vit("w.pt", registers=1, layer_scale=0.5)
    arguments = [*images, *SMALL, "model.weights=w.pt", "train.steps=2", "eval.every_steps=0", "adapt=none"]
    arguments += ["loss=dinov2", "loss.prototypes=11"]
    train(*arguments, "run.dir=whole")
    assert saved_state("whole")["model/backbone.pos_embed"].shape == (1, 1 + 8 * 8, 192)
    train(*arguments, "run.dir=broken", "train.stop_at=1")
    os.remove("w.pt")
    assert "model.pooling: class before, mean now" in refused(*arguments, "run.dir=broken", "model.pooling=mean")
    train(*arguments, "run.dir=broken")
    assert difference("whole", "broken") == 0
    manifest = json.loads((checkpoints("broken")[-1] / "manifest.json").read_text())
    assert manifest["config"]["model"]["heads"] == 3


def test_a_run_of_an_earlier_release_keeps_its_model_and_normalisation(folder):
    before = compose_config("model=vit_small", "model.layer_scale=1", "model.patch_size=14", "loss=dino")
    values = dataclasses.asdict(before)
    values["model"]["weights"] = os.path.abspath("w")
    old_keys = ("name", "weights", "patch_size", "depth", "width", "registers", "layer_scale", "sincos", "drop_path")
    stored = values | {"model": {key: values["model"][key] for key in old_keys}}
    chosen = {"model", "model.weights", "model.layer_scale"}
    assert before.with_keys(follow_weights(values, chosen, stored)) == before
    assert before.with_keys(follow_weights(values, chosen, None)).model.position_grid == 37


@pytest.mark.slow
def test_weights_that_only_the_first_rank_can_see(images):
    """Each rank has its own working folder, as if on its own node."""
    for node in ("0", "1"):
        Path(node).mkdir()
    timm_folder("0/w", "test_resnet", mean=(0.1, 0.2, 0.3))
    arguments = [*images, *SMALL, "model.weights=w", "train.steps=2", "eval.every_steps=0", "train.precision=fp64"]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    run = f"run.dir={os.path.abspath('spread')}"

    def rank(number):
        env = place | {"RANK": number, "LOCAL_RANK": number}
        return Command("train", *arguments, run, env=env, before=lambda: os.chdir(number))

    with rank("0") as first, rank("1") as second:
        first.wait(0)
        second.wait(0)
    train(*arguments, "model.weights=0/w", "run.dir=alone")
    assert difference("spread", "alone") < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "size"), [("botnet26t_256", 256), ("halonet26t", 256), ("vit_tiny_patch16_384", 224), ("resnet26t", 224)]
)
def test_a_model_of_timm_keeps_a_larger_size_only_if_it_needs_it(arch, size):
    keys = ["model=timm", f"model.arch={arch}", "model.weights=pretrained", "adapt=none"]
    assert compose_config(*keys, "data=folder", "data.path=photos").data.size == size
