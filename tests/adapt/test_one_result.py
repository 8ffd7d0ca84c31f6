"""An adaptation on any engine, ranks and interruptions against one process, across the end of the heads' warm-up."""

import pytest

from tests.support.commands import SMALL, difference, metrics, train
from tests.support.methods import full
from tests.support.starts import start

STEPS = [*SMALL, "train.steps=6", "adapt.head_warmup_fraction=0.5", "adapt.anchor=5", "optim.lr=0.01"]
STEPS += ["eval.every_steps=6", "eval.bank_size=12", "monitor.images=12", "optim.eps=1e-4"]
FSDP = "distributed=fsdp distributed.nproc=3"
SHARDED = "distributed=sharded_ddp distributed.nproc=2"
DDP = "distributed=ddp distributed.nproc=2"
PARTS = "train.micro_batch_size=2 train.activation_checkpointing=true"

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("network", "method", "keys", "engine"),
    [
        ("vit", "dinov2", "adapt=lora views.local_count=2 views.local_size=8", f"{FSDP} {PARTS}"),
        pytest.param("vit", "simclr", "adapt=last_blocks", f"{DDP} {PARTS}", marks=slow),
        pytest.param(
            "convnet", "byol", "adapt=last_blocks adapt.blocks=2 adapt.update_batch_norm=true", SHARDED, marks=slow
        ),
        pytest.param("vit", "dino", "adapt=full loss.projector=false", f"{FSDP} {PARTS}", marks=slow),
        full("vit", "dinov2", "adapt=last_blocks loss.projector=false", f"{SHARDED} {PARTS}"),
        full("vit", "vicreg", "adapt=last_blocks", f"{FSDP} distributed.reshard_after_forward=false {PARTS}"),
        full("vit", "dino", "adapt=lora", f"{FSDP} distributed.cpu_offload=true"),
        full("vit", "mae", "adapt=lora", SHARDED),
        full("vit", "moco_v3", "adapt=last_blocks", f"{DDP} distributed.static_graph=true"),
        full("convnet", "byol", "adapt=lora", FSDP),
        full("convnet", "simclr", "adapt=last_blocks", f"{FSDP} distributed.sync_batchnorm=false"),
        full("timm_vit", "simclr", "adapt=last_blocks", f"{FSDP} {PARTS}"),
        full("timm_resnet", "dino", "adapt=lora", DDP),
    ],
)
def test_ranks_and_stops_change_nothing(images, network, method, keys, engine):
    common = [*images, *start(network, method), *STEPS, *keys.split(), "train.precision=fp64"]
    train(*common, "run.dir=alone")
    for stop in ("train.stop_at=2", "train.stop_at=4", "train.stop_at=null"):
        train(*common, *engine.split(), stop, "run.dir=ranks")
    assert difference("ranks", "alone") < 1e-9
    for key in ("train/loss", "train/grad_norm", "val/loss", "val/knn_top1"):
        assert dict(metrics("ranks", key)) == pytest.approx(dict(metrics("alone", key)), abs=1e-9, rel=0)


@pytest.mark.parametrize("engine", [pytest.param(DDP, marks=slow), full(SHARDED), full(FSDP)])
def test_resuming_is_bit_identical_and_needs_no_weights(images, tmp_path, engine):
    common = [*images, *start("vit", "dino"), *STEPS, "adapt=lora", *engine.split()]
    train(*common, "run.dir=whole")
    train(*common, "run.dir=broken", "train.stop_at=3")
    (tmp_path / "vit.safetensors").unlink()
    train(*common, "run.dir=broken")
    assert difference("broken", "whole") == 0
