"""`model.weights`. The files are made as their programs' saving code makes them."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from sslrun.commands.train import backbone as run_backbone
from sslrun.errors import UserError
from sslrun.models.config import ConvNetConfig, LibraryConfig, ResNetConfig, ViTConfig
from sslrun.models.convnet import ConvNet
from sslrun.weights.config import NetworkChoice, NetworkRunConfig
from sslrun.weights.network import load_network
from tests.support.commands import (
    CONFIG_DIR,
    SMALL,
    TINY,
    Command,
    checkpoints,
    difference,
    free_port,
    refused,
    saved_state,
    train,
    with_sslrun,
)

VIT = {"depth": 2, "embed_dim": 64, "num_heads": 1, "img_size": 32, "patch_size": 8}


def shaken(network):
    """No tensor keeps a value that a new network would have too."""
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.02 * torch.rand_like(tensor)
    return network.eval()


def timm_vit(**changes):
    return shaken(timm.create_model("vit_tiny_patch16_224", num_classes=0, **VIT | changes))


def own_vit(**changes):
    return ViTConfig("vit_tiny", **{"depth": 2, "width": 64} | changes)


def loaded(model, path, size=32):
    model.weights = str(path)
    return load_network(NetworkChoice(NetworkRunConfig(), model, size))


def assert_same_features(network, reference, size=32):
    images = torch.randn(2, 3, size, size)
    torch.testing.assert_close(network.backbone(images), reference(images), atol=1e-5, rtol=1e-5)


def behind(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def decoy(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


HEAD = {"weight": torch.ones(2, 2)}
OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": np.float64(0.1), "params": [0]}]}


def vissl(trunk, loss=None):
    model = {"trunk": trunk, "heads": behind("0.clf.0.", HEAD)}
    task = {"base_model": {"model": model}, "optimizer": {"optim": OPTIMIZER}, "loss": loss or {}}
    return {"type": "consolidated", "iteration": 9, "loss": loss or {}, "classy_state_dict": task}


def dino(state):
    return {
        "student": behind("module.backbone.", decoy(state)) | behind("module.head.mlp.0.", HEAD),
        "teacher": behind("backbone.", state) | behind("head.mlp.0.", HEAD),
        "optimizer": OPTIMIZER,
        "args": argparse.Namespace(arch="vit_small", output_dir=Path("out"), schedule=np.arange(3.0)),
        "dino_loss": {"center": torch.ones(1, 2)},
    }


RESNET_FILES = {
    "torchvision": lambda state: state | behind("fc.", HEAD),
    "without counters": lambda state: {name: value for name, value in state.items() if "num_batches" not in name},
    "VISSL": lambda state: vissl(behind("_feature_blocks.", state)),
    "VISSL, wrapped": lambda state: vissl(behind("base_model._feature_blocks.", state)),
    "VISSL, old": lambda state: {"model_state_dict": behind("trunk._feature_blocks.", state)},
    "VISSL, bare": lambda state: behind("_feature_blocks.", state),
    "VISSL's NPID or PIRL": lambda state: vissl(
        behind("_feature_blocks.", state), {"nce_average.memory": torch.ones(5, 2), "nce_average.params": torch.ones(4)}
    ),
    "DeepCluster v2": lambda state: behind("module.", state | behind("prototypes.prototypes0.", HEAD)),
    "DINO": dino,
    "MoCo": lambda state: {
        "arch": "resnet18",
        "state_dict": behind("module.encoder_k.", decoy(state))
        | behind("module.encoder_q.", state | behind("fc.0.", HEAD))
        | {"module.queue": torch.ones(2, 2)},
    },
    "MoCo v3": lambda state: {
        "state_dict": behind("module.momentum_encoder.", decoy(state))
        | behind("module.base_encoder.", state | behind("fc.0.", HEAD))
        | behind("module.predictor.0.", HEAD)
    },
    "SwAV": lambda state: behind("module.", state | behind("projection_head.0.", HEAD) | behind("prototypes.", HEAD)),
    "SwAV, in training": lambda state: {"state_dict": RESNET_FILES["SwAV"](state), "optimizer": OPTIMIZER},
}


def transformers(state):
    names = {
        "cls_token": "embeddings.cls_token",
        "pos_embed": "embeddings.position_embeddings",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "blocks": "encoder.layer",
        "attn.proj": "attention.output.dense",
    }
    saved = {}
    for name, tensor in state.items():
        name = "layer" + name if name.startswith("norm.") else name
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        parts = zip(("query", "key", "value"), tensor.chunk(3), strict=False) if "qkv" in name else [("", tensor)]
        saved |= {name.replace("attn.qkv", f"attention.attention.{part}"): rows for part, rows in parts}
    return saved


MASK_OF_VISSL = {"patch_masking.masked_embed": torch.ones(1, 2)}
VIT_FILES = {
    "transformers": transformers,
    "timm": lambda state: state | behind("head.", HEAD),
    "VISSL": vissl,
    "VISSL's DINO": lambda state: vissl(decoy(state), behind("momentum_teacher.trunk.", state)),
    "VISSL's DINO under DDP": lambda state: vissl(decoy(state), behind("momentum_teacher.module.trunk.", state)),
    "VISSL's iBOT": lambda state: vissl(
        decoy(state) | MASK_OF_VISSL,
        {"criterion": {"center": torch.ones(1, 2)}, "teacher": behind("module.trunk.", state | MASK_OF_VISSL)},
    ),
    "DINO": dino,
    "MAE": lambda state: {"model": state | behind("decoder_pred.", HEAD) | {"mask_token": torch.ones(1, 1, 2)}},
}


@pytest.fixture(scope="module")
def resnet():
    network = shaken(torchvision.models.resnet18())
    network.fc = torch.nn.Identity()
    return network


@pytest.mark.parametrize("layout", RESNET_FILES)
def test_resnet_layouts(layout, resnet):
    torch.save(RESNET_FILES[layout](resnet.state_dict()), "w.torch", _use_new_zipfile_serialization="MoCo" in layout)
    network = loaded(ResNetConfig("resnet18"), "w.torch")
    os.remove("w.torch")
    assert_same_features(network, resnet)
    assert network.model.stem == "standard" and "120 tensors, 11.2M parameters" in network.report


@pytest.mark.parametrize("layout", VIT_FILES)
def test_vit_layouts(layout):
    reference = timm_vit()
    torch.save(VIT_FILES[layout](reference.state_dict()), "w.pth")
    network = loaded(own_vit(), "w.pth")
    assert_same_features(network, reference)
    assert network.model.patch_size == 8 and ("teacher" in network.report) == ("DINO" in layout or "iBOT" in layout)


def test_positions_are_resized_as_timm_does_it():
    reference = timm_vit(dynamic_img_size=True)
    save_file(reference.state_dict(), "misnamed.pt")
    network = loaded(own_vit(), "misnamed.pt", size=48)
    assert_same_features(network, reference, size=48)
    assert "from 4 x 4 to 6 x 6 patches" in network.report


def test_dinov2s_registers_and_layer_scale():
    torch.manual_seed(0)
    reference = timm_vit(reg_tokens=2, no_embed_class=True, init_values=0.5)
    state = dict(reference.state_dict())
    # There the class token has a position.
    position = torch.randn(1, 1, 64)
    state |= {"pos_embed": torch.cat([position, state["pos_embed"]], 1), "cls_token": state["cls_token"] - position}
    state |= {"register_tokens": state.pop("reg_token"), "mask_token": torch.ones(1, 64)}
    torch.save(state, "w.pth")
    assert_same_features(loaded(own_vit(registers=2, layer_scale=1.0), "w.pth"), reference)
    with pytest.raises(UserError, match=r"model.depth=2 model.patch_size=8 model.registers=2 model.layer_scale=1"):
        loaded(own_vit(), "w.pth")


def test_moco_v3s_small_vit_needs_its_twelve_heads():
    reference = timm_vit(embed_dim=384, num_heads=12, depth=1)
    torch.save({"state_dict": behind("module.base_encoder.", reference.state_dict())}, "w.pth.tar")
    with pytest.raises(UserError, match=r"model.options.num_heads=12"):
        loaded(ViTConfig("vit_small", depth=1), "w.pth.tar")
    options = {"num_heads": 12, "depth": 1, "patch_size": 8}
    assert_same_features(
        loaded(LibraryConfig("timm", "vit_small_patch16_224", options=options), "w.pth.tar"), reference
    )


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def convnet_state(**changes):
    return dict(ConvNet(ConvNetConfig("convnet", 4)).state_dict()) | changes


def looped():
    content = {}
    content["self"] = content
    return content


BAD_FILES = {
    "mkdir": lambda: {"model": convnet_state(), "extra": Trap()},
    "an object of sslrun.models.convnet.ConvNet": lambda: ConvNet(ConvNetConfig("convnet", 4)),
    "FSDP pieces": lambda: {"type": "shard_list", "shards": ["rank0.torch"]},
    "holds no tensors": looped,
    "1 missing: layers.0.bn.bias": lambda: {k: v for k, v in convnet_state().items() if k != "layers.0.bn.bias"},
    "1 without a place in the model: extra": lambda: convnet_state(extra=torch.ones(1)),
    "layers.0.bn.bias is [1], not [4]": lambda: convnet_state(**{"layers.0.bn.bias": torch.ones(1)}),
    "finite": lambda: convnet_state(**{"layers.0.bn.bias": torch.full([4], torch.nan)}),
    "VISSL's RegNet": lambda: vissl({"_feature_blocks.block1.block1-0.proj.weight": torch.ones(1)}),
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "a web page": lambda: b"\n<!DOCTYPE html>",
    "neither a safetensors file": lambda: b"",
    "cut short, damaged": lambda: b"PK\x03\x04 and no more",
    "cut short or damaged": lambda: b"\xff\0\0\0\0\0\0\0{",
}


@pytest.mark.parametrize("expected", BAD_FILES)
def test_a_bad_file_is_refused_before_anything_starts(expected):
    content = BAD_FILES[expected]()
    Path("w.pt").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "w.pt")
    assert expected in refused("model.width=4", "model.weights=w.pt", "run.dir=run")
    assert os.listdir() == ["w.pt"]


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ("nowhere.pt", "No such file"),
        (".", "not a run"),
        ("", "shell variable"),
        ("pretrained", "no published weights"),
    ],
)
def test_refused_sources(weights, expected):
    assert expected in refused(f"model.weights={weights}")


def test_student_and_teacher_start_from_the_weights_on_every_rank(images):
    state = shaken(ConvNet(ConvNetConfig("convnet", 4))).state_dict()
    torch.save(state, name := "my weights (1), final=yes.pt")
    arguments = [*images, *SMALL, "model.width=4", "loss=probe", "train.steps=1", "optim.lr=0", "eval.every_steps=0"]
    arguments += ["distributed=fsdp", "distributed.nproc=2", f"model.weights={name}", "run.dir=run", *CONFIG_DIR]
    arguments += ["adapt=none"]
    assert f"{name}: 24 tensors" in train(*arguments)
    kernels = {key: value for key, value in saved_state("run").items() if key.endswith("layers.3.conv.weight")}
    assert len(kernels) == 2 and all(torch.equal(value, state["layers.3.conv.weight"]) for value in kernels.values())


@pytest.mark.parametrize(("depth", "status"), [(2, 0), (1, 2)])
def test_under_a_launcher_only_the_first_rank_reads(images, depth, status):
    torch.save(timm_vit().state_dict(), "w.pt")
    arguments = [*images, *SMALL, "model=vit_mini", f"model.depth={depth}", "model.width=64", "model.weights=w.pt"]
    arguments += ["train.steps=1", "eval.every_steps=0", "loss.hidden_dim=16", "run.dir=run"]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}

    def rank(number, before=None):
        return Command("train", *arguments, env=place | {"RANK": number, "LOCAL_RANK": number}, before=before)

    with rank("0") as first, rank("1", lambda: setattr(run_backbone, "read_weights", None)) as second:
        output = first.wait(status) + second.wait(status)
    assert output.count("without a place" if status else "Loaded") == 1 and "Traceback" not in output


def test_a_run_continues_without_its_weights_file(images):
    torch.save(timm_vit().state_dict(), "w.pt")
    arguments = [*images, *SMALL, "model=vit_tiny", "model.depth=2", "model.width=64", "model.weights=w.pt"]
    arguments += ["train.steps=2", "eval.every_steps=0", "loss.hidden_dim=16"]
    train(*arguments, "run.dir=whole")
    train(*arguments, "run.dir=broken", "train.stop_at=1")
    os.remove("w.pt")
    assert "Loaded" not in train(*arguments, "run.dir=broken")
    assert difference("whole", "broken") == 0 and "patch_size: 8" in Path("broken/config.yaml").read_text()


def test_a_run_or_a_checkpoint_as_weights(images):
    arguments = [*images, *TINY, "train.steps=2", "checkpoint.every_steps=1", "eval.every_steps=0"]
    train(*arguments, "run.dir=first")
    older, newest = checkpoints("first")
    assert "at step 2" in loaded(ConvNetConfig("convnet", 4), "first").report
    assert loaded(ConvNetConfig("convnet", 4), older).step == 1
    assert "That run has model=convnet model.width=4." in refused("model=resnet18", "model.weights=first")
    (file,) = newest.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    network = loaded(ConvNetConfig("convnet", 4), "first")
    assert network.step == 1 and "step-00000002 is damaged" in network.warnings[0]
    shutil.rmtree(older)
    assert "is whole" in refused("model.width=4", "model.weights=first")


def test_torchvisions_published_weights_come_from_its_cache(resnet, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub/checkpoints" / Path(torchvision.models.ResNet18_Weights.DEFAULT.url).name
    cached.parent.mkdir(parents=True)
    torch.save(RESNET_FILES["torchvision"](resnet.state_dict()), cached)
    for model in (ResNetConfig("resnet18"), LibraryConfig("torchvision", "resnet18.IMAGENET1K_V1")):
        network = loaded(model, "pretrained", size=None)
        assert_same_features(network, resnet)
        assert network.preprocessing.size == 224 and "Left out: fc." in network.report


@pytest.mark.full
def test_timms_published_weights_train_on_two_ranks(images):
    # A new interpreter, because the download's threads do not belong in the process that the tests fork.
    arguments = [*images, *SMALL, "model=timm", "model.arch=resnet18.a1_in1k", "model.weights=pretrained"]
    arguments += ["train.steps=1", "optim.lr=0", "eval.every_steps=0", "distributed.nproc=2", "run.dir=run"]
    command = [sys.executable, "-m", "sslrun", "train", *arguments]
    result = subprocess.run(command, env=with_sslrun(), capture_output=True, text=True, timeout=600)
    if "Cannot download" in result.stderr:
        pytest.skip("needs timm/resnet18.a1_in1k from the model hub")
    assert result.returncode == 0 and "timm/resnet18.a1_in1k: 120 tensors" in result.stdout, result.stderr
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    published = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", local_files_only=True))
    assert torch.equal(saved_state("run")["model/backbone.network.conv1.weight"], published["conv1.weight"])
