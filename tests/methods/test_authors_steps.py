"""From the same weights and views, a published recipe takes the steps that its authors' program took.

Each file in authors_steps names that program's commit and says how it was run. The files hold only its results, so
they cannot be made again from sslrun: a change of the weights, views or sizes needs the authors' code.
"""

import functools
import json
from pathlib import Path

import pytest
import torch

from sslrun.runtime import comm
from tests.support import simulated_cuda
from tests.support.methods import full
from tests.support.ranks import on_ranks
from tests.support.trajectories import (
    SIZES,
    reduced_config,
    reduced_learner,
    root_mean_square,
    seed_weights,
    seeded_step,
    update_statistics,
    whole_weights,
)

TOLERANCE = 1e-8
SHORTEST_UPDATE = 1e-3
"""A gap counts relative to its tensor's update, or to this for a tensor that has hardly moved."""

BARLOW, DINO, DINOV2, MAE, MOCO_RESNET, MOCO_VIT, SIMSIAM, SWAV, VICREG = SIZES
WITHOUT_GRADIENT = (MOCO_VIT, "backbone.norm.bias")
"""The head's BatchNorm removes this bias. AdamW blows the rounding errors that are its gradient up to steps of 1e-11.

So its gap counts relative to the tensor itself.
"""
WARM_UP = {"optim.warmup_start": None, "optim.warmup_reaches_peak": True}
PER_VIEW = {"loss.batch_norm_per_view": False}
OF_DINO = {
    "optim.warmup_start": None,
    "optim.clip_scope": "whole",
    "optim.decayed": "weights",
    "model.position_antialias": True,
    "model.position_offset": 0.0,
}
SET_BACK = {
    BARLOW: WARM_UP | PER_VIEW | {"optim.weight_decay": 1e-6, "optim.bias_lr_factor": 0.024},
    DINO: OF_DINO,
    DINOV2: OF_DINO
    | {
        "optim.keep_frozen_gradients": False,
        "model.drop_path_uniform": False,
        "loss.sinkhorn_iterations": 3,
        "loss.shared_head": False,
        "loss.koleo_group_size": None,
        "loss.mask_token_in_backbone": False,
        "loss.prototype_gain": False,
        "loss.temperature_warmup_epochs": 60,
    },
    MAE: WARM_UP | {"optim.decayed": "weights"},
    MOCO_RESNET: WARM_UP | PER_VIEW,
    MOCO_VIT: WARM_UP | PER_VIEW | {"optim.decayed": "tokens", "loss.teacher_moves_first": False},
    SIMSIAM: PER_VIEW | {"optim.decayed": "weights", "optim.lr_by_epoch": False},
    SWAV: {
        "optim.name": "lars",
        "optim.decayed": "weights",
        "optim.warmup_start": None,
        "loss.normalize_after_step": False,
        "loss.freeze_epochs": 1,
    },
    VICREG: WARM_UP | PER_VIEW,
}
"""The keys that make each recipe's step the authors', with the values that they have otherwise."""

config_of_recipe = functools.cache(reduced_config)


@functools.cache
def authors(recipe):
    return json.loads((Path(__file__).parent / "authors_steps" / f"{recipe}.json").read_text())


def gaps(recipe, config):
    """The relative gap of each step's loss, and of each tensor's update, from the authors'."""
    theirs = authors(recipe)
    learner = reduced_learner(config)
    seed_weights(learner)
    result = {}
    for step, loss in zip(theirs["steps"], theirs["losses"], strict=True):
        ours = comm.mean(learner.step(*seeded_step(config, step)).loss).item()
        result[f"the loss of step {step}"] = abs(ours / loss - 1)
    for name, weight in whole_weights(learner).items():
        if name in theirs["updates"]:
            length, along = update_statistics(name, weight)
            their_length, their_along = theirs["updates"][name]
            gap = max(abs(length - their_length), abs(along - their_along))
            if (recipe, name) == WITHOUT_GRADIENT:
                their_length = weight.norm().item()
            result[name] = gap / max(their_length, SHORTEST_UPDATE)
    return result


def assert_the_authors_steps(recipe, result):
    assert result.keys() >= authors(recipe)["updates"].keys()
    assert {name: gap for name, gap in result.items() if not gap < TOLERANCE} == {}


@pytest.mark.parametrize("recipe", SIZES)
def test_a_recipe_takes_the_authors_steps(recipe):
    assert_the_authors_steps(recipe, gaps(recipe, config_of_recipe(recipe)))


@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        (pytest.param if key == list(keys)[-1] else full)(recipe, key)
        for recipe, keys in SET_BACK.items()
        for key in keys
    ],
)
def test_the_steps_differ_when_one_key_is_set_back(recipe, key):
    config = config_of_recipe(recipe).with_keys({key: SET_BACK[recipe][key]})
    assert max(gaps(recipe, config).values()) > 10 * TOLERANCE


def otherwise_initialised(recipe, config):
    """The tensors whose scale is not the authors', beyond the chance of two draws."""
    weights = dict(reduced_learner(config).method.named_parameters())
    names = []
    for name, scale in authors(recipe)["start"].items():
        if root_mean_square(weights[name]) != pytest.approx(scale, rel=4 / weights[name].numel() ** 0.5):
            names.append(name)
    return names


@pytest.mark.parametrize("recipe", SIZES)
def test_a_recipes_weights_start_at_the_authors_scale(recipe):
    assert otherwise_initialised(recipe, config_of_recipe(recipe)) == []


@pytest.mark.parametrize(
    ("recipe", "keys", "tensor"),
    [
        (DINO, {"model.init": "dinov2"}, "backbone.cls_token"),
        (DINO, {"loss.prototype_length": 1.0}, "head.prototypes.weight"),
        (MAE, {"model.init": "dino"}, "backbone.patch_embed.proj.weight"),
        (MOCO_VIT, {"model.init": "mae"}, "backbone.blocks.0.attn.qkv.weight"),
    ],
)
def test_the_scale_differs_with_another_initialisation(recipe, keys, tensor):
    assert tensor in otherwise_initialised(recipe, config_of_recipe(recipe).with_keys(keys))


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (DINO, "distributed=fsdp"),
        (DINOV2, "distributed=sharded_ddp train.micro_batch_size=2"),
        full(DINO, "distributed=sharded_ddp train.micro_batch_size=1"),
        full(DINOV2, "distributed=fsdp train.micro_batch_size=2"),
        full(DINOV2, "distributed=ddp train.activation_checkpointing=true"),
        full(MAE, "distributed=fsdp train.micro_batch_size=2"),
        full(MOCO_VIT, "distributed=fsdp"),
        full(SIMSIAM, "distributed=sharded_ddp"),
        full(SWAV, "distributed=fsdp"),
        full(SWAV, "distributed=fsdp distributed.reshard_after_forward=false"),
        full(SWAV, "distributed=sharded_ddp"),
        full(VICREG, "distributed=ddp train.activation_checkpointing=true"),
    ],
)
def test_two_ranks_take_the_authors_steps_with_any_engine(recipe, options):
    config = reduced_config(recipe, *options.split())
    for result in on_ranks(2, gaps, recipe, config):
        assert_the_authors_steps(recipe, result)


@simulated_cuda.required
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (DINOV2, "train.precision=bf16"),
        full(DINOV2, "train.precision=fp16 distributed=fsdp"),
        full(DINO, "train.precision=fp16"),
        full(MOCO_VIT, "train.precision=bf16"),
        full(SWAV, "train.precision=fp32"),
        full(SWAV, "train.precision=fp16 distributed=fsdp"),
    ],
)
def test_on_a_gpu_the_authors_step_never_waits(recipe, options):
    config = reduced_config(recipe, *options.split())

    def waits():
        device = simulated_cuda.device()
        learner = reduced_learner(config, device)
        steps = [seeded_step(config, step) for step in authors(recipe)["steps"][:3]]
        for batch, _ in steps:
            batch.views[:] = [view.to(device, torch.float32) for view in batch.views]
        learner.step(*steps[0])
        simulated_cuda.counters.clear()
        for step in steps[1:]:
            learner.step(*step)
        return len(simulated_cuda.counters.waits), learner.is_finite()

    assert simulated_cuda.on_gpus(1, waits) == [(0, True)]
