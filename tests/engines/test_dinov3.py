"""DINOv3, whose rotary coordinates are scaled at random, trains alike on every engine and any ranks."""

import functools

import numpy as np
import pytest
import torch

from sslrun.models.config import ViTConfig
from sslrun.models.vit import VisionTransformer
from tests.support.commands import SMALL, difference, metrics, train
from tests.support.methods import full
from tests.support.published import DINOV3, TIMM_VIT, assert_same, shaken, timm_folder

HEADS = "loss.hidden_dim=16 loss.output_dim=8"
DINOV2 = f"loss=dinov2 {HEADS} loss.prototypes=11 views.local_size=8 model.drop_path=0.2"
ENGINES = [
    "distributed.nproc=3 distributed=fsdp train.activation_checkpointing=true",
    "distributed.nproc=2 distributed=sharded_ddp",
    "distributed.nproc=2 train.micro_batch_size=3",
]


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    weights = tmp_path_factory.mktemp("weights")
    timm_folder(weights, DINOV3, global_pool="token", **TIMM_VIT)

    @functools.cache
    def run(overrides):
        folder = tmp_path_factory.mktemp("run")
        common = [*images, *SMALL, f"model.weights={weights}", "adapt=none", "train.precision=fp64", "train.steps=3"]
        train(*common, "eval.every_steps=0", f"run.dir={folder}", *overrides.split())
        return folder

    return run


@pytest.mark.parametrize(
    ("method", "engine"),
    [
        pytest.param(DINOV2, ENGINES[0], marks=pytest.mark.slow),
        *(full(DINOV2, engine) for engine in ENGINES[1:]),
        *(full("loss=mae loss.decoder_heads=1", engine) for engine in ENGINES),
        # These keep timm's own class.
        *(full(f"loss=dino {HEADS} loss.batch_norm=false views.local_size=8", engine) for engine in ENGINES),
    ],
)
def test_every_engine_equals_one_process(run, method, engine):
    spread, alone = run(f"{method} {engine}"), run(method)
    assert difference(spread, alone) < 1e-9
    assert dict(metrics(spread, "train/loss")) == pytest.approx(dict(metrics(alone, "train/loss")), abs=1e-9, rel=0)


def rotary_vit(**keys):
    config = ViTConfig("vit_tiny", width=32, heads=2, depth=2, patch_size=4, registers=2, rope_base=100, **keys)
    return shaken(VisionTransformer(config, 16))


def test_the_scale_of_the_coordinates_follows_from_a_views_key():
    network = rotary_vit(rope_rescale=2)
    images = torch.randn(1, 3, 16, 16).expand(3, -1, -1, -1)
    keys = np.array([5, 6, 5], np.uint64)
    unscaled = network(images, keys)
    scaled = network.train()(images, keys)
    assert_same(scaled[0], scaled[2])
    assert_same(scaled[1], network(images[:1], keys[1:2])[0])
    assert (scaled[0] - scaled[1]).abs().max() > 1e-3 and (scaled[0] - unscaled[0]).abs().max() > 1e-3


def test_visible_patches_keep_their_rotation():
    network = rotary_vit()
    images = torch.randn(2, 3, 16, 16)
    order = torch.stack([torch.randperm(16), torch.randperm(16)])
    features, patches = network.tokens(images, None)
    shuffled_features, shuffled = network.tokens(images, None, visible=order)
    assert_same(shuffled_features, features)
    assert_same(shuffled, patches[torch.arange(2)[:, None], order])
