"""The architecture follows from timm's folders and from bare files, which are made as their programs make them."""

import json
import re
import shlex
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from sslrun.errors import UserError
from sslrun.models.config import LibraryConfig
from sslrun.weights.own_vit import timm_as_own_vit
from tests.support.methods import full
from tests.support.published import DINOV3, TIMM_VIT, assert_same, edit_json, opened, shaken, timm_folder

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def behind(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def renamed(state, **names):
    for ours, theirs in names.items():
        state = {name.replace(ours, theirs): tensor for name, tensor in state.items()}
    return state


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("test_resnet", {}),
        ("test_efficientnet", {"num_classes": 3}),
        ("test_vit3", {"depth": 1, "img_size": 32}),
        (DINOV3, TIMM_VIT | {"global_pool": "token"}),
    ],
)
def test_a_folder_of_timm(arch, options):
    theirs = timm_folder("w", arch, mean=(0.1, 0.2, 0.3), **options)
    network = opened("w", size=32)
    assert network.model.name == "timm" and network.preprocessing.mean == [0.1, 0.2, 0.3]
    assert_same(network.backbone(IMAGES), theirs(IMAGES))


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("vit_tiny_patch16_224", {"qkv_bias": False, "dynamic_img_size": True, "img_size": 24}),
        ("deit3_small_patch16_224", {"dynamic_img_size": True, "img_size": 24}),
        ("vit_giant_patch14_reg4_dinov2", {"dynamic_img_size": True, "img_size": 40}),
        ("vit_small_patch16_dinov3", {"global_pool": "token"}),
        (DINOV3, {}),
    ],
)
def test_timms_vits_as_our_own(arch, options):
    theirs = timm_folder("w", arch, **TIMM_VIT | options)
    backbone = opened("w", size=32, name="vit_tiny", width=32).backbone
    images = torch.randn(2, 3, 16, 28)
    assert_same(backbone(images), theirs(images))
    wanted = theirs.forward_intermediates(images, [0, 1], norm=True, intermediates_only=True)
    assert_same(torch.stack(backbone.feature_maps(images, [0, -1])), torch.stack(wanted))


@pytest.mark.parametrize(
    "options",
    [
        {"act_layer": "quick_gelu"},
        {"act_layer": "gelu_tanh"},
        {"global_pool": "avg"},  # Its norm then comes after the pooling.
        {"global_pool": "max", "fc_norm": False},
        {"qk_norm": True},
        {"reg_tokens": 2},  # They have positions.
        {"norm_layer": "rmsnorm"},
    ],
)
def test_a_vit_that_computes_otherwise_is_not_taken_for_ours(options):
    assert timm_as_own_vit(LibraryConfig("timm", arch="vit_tiny_patch16_224", options=TIMM_VIT | options)) is None


def test_naming_our_vit_does_not_hide_another_activation():
    timm_folder("w", "vit_tiny_patch16_224", act_layer="relu", img_size=32, **TIMM_VIT)
    with pytest.raises(UserError, match="does not compute what timm's"):
        opened("w", name="vit_tiny", width=32, depth=2, heads=2)
    Path("w/config.json").write_text(json.dumps({"model_type": "vit", "hidden_act": "relu"}))
    assert "hidden_act='relu'" in opened("w", size=32, name="vit_tiny", width=32, depth=2, heads=2).warnings[0]


def as_meta_saves_dinov3(network):
    state = renamed(network.state_dict(), reg_token="storage_tokens", gamma_1="ls1.gamma", gamma_2="ls2.gamma")
    state = renamed(state, fc1_g="w1", fc1_x="w2", fc2="w3")
    for number in range(2):
        attention = f"blocks.{number}.attn."
        query, value = state.pop(f"{attention}q_bias"), state.pop(f"{attention}v_bias")
        state[f"{attention}qkv.bias"] = torch.cat([query, torch.randn(32), value])
        state[f"{attention}qkv.bias_mask"] = torch.tensor([1.0, 0.0, 1.0]).repeat_interleave(32)
    return state | {"mask_token": torch.ones(1, 32), "rope_embed.periods": network.rope.periods.bfloat16()}


def test_metas_dinov3():
    theirs = shaken(timm.create_model(DINOV3, global_pool="token", **TIMM_VIT))
    state = as_meta_saves_dinov3(theirs)
    torch.save({"teacher": behind("backbone.", state) | {"dino_head.last_layer.weight": torch.ones(2)}}, "w.pth")
    network = opened("w.pth", size=32)
    assert_same(network.backbone(IMAGES), theirs(IMAGES))
    assert network.model.heads == 2 and not network.warnings
    options = TIMM_VIT | {"global_pool": "token"}
    assert_same(opened("w.pth", 32, name="timm", arch=DINOV3, options=options).backbone(IMAGES), theirs(IMAGES))
    with pytest.raises(UserError, match="does not fit"):  # timm's converter would drop the biases.
        opened("w.pth", 32, name="timm", arch=DINOV3.removesuffix("_qkvb"), options=options)
    torch.save(state | {"rope_embed.periods": torch.ones(4)}, "w.pth")
    assert "rope_embed.periods" in opened("w.pth", size=32).warnings[0]


def test_metas_dinov2_with_swiglu():
    theirs = shaken(timm.create_model("vit_giant_patch14_dinov2", img_size=32, **TIMM_VIT))
    state = renamed(theirs.state_dict(), fc1="w12", fc2="w3") | {"mask_token": torch.zeros(1, 32)}
    torch.save(state, "w.pth")
    network = opened("w.pth", size=32, heads=2)
    assert_same(network.backbone(IMAGES), theirs(IMAGES))
    assert not network.model.position_antialias
    in_timm = opened("w.pth", 32, name="timm", arch="vit_giant_patch14_dinov2", options=TIMM_VIT)
    assert_same(in_timm.backbone(IMAGES), theirs(IMAGES))


def test_metas_convnext():
    theirs = shaken(timm.create_model("convnext_tiny", depths=[1, 1, 2, 1], dims=[8, 8, 16, 24], num_classes=0))
    state = renamed(theirs.state_dict(), conv_dw="dwconv", **{"mlp.fc": "pwconv", "blocks.": "", "head.norm": "norm"})
    state = renamed(state, stem="downsample_layers.0")
    state = {re.sub(r"stages\.(\d)\.downsample", r"downsample_layers.\1", name): state[name] for name in state}
    torch.save(state | behind("norms.3.", theirs.head.norm.state_dict()), "w.pth")
    assert_same(opened("w.pth", size=32).backbone(IMAGES), theirs(IMAGES))


@pytest.mark.parametrize(("width", "heads", "prefix"), [full(1280, 16, "model."), (384, 12, "module.base_encoder.")])
def test_heads_that_are_not_64_wide_come_from_a_table(width, heads, prefix):
    theirs = timm.models.VisionTransformer(
        32, 16, num_classes=0, embed_dim=width, depth=1, num_heads=heads, mlp_ratio=0.1
    )
    save_file(behind(prefix, theirs.state_dict()), "w.safetensors")
    assert_same(opened("w.safetensors", size=32).backbone(IMAGES), theirs(IMAGES))
    with pytest.raises(UserError) as refusal:
        opened("w.safetensors", size=32, name="vit_tiny", depth=1)
    words = shlex.split(re.search(r"They look like model=(.*)\.", str(refusal.value))[1])
    hinted = {key.removeprefix("model."): json.loads(value) for key, value in (word.split("=") for word in words[1:])}
    assert_same(opened("w.safetensors", size=32, name=words[0], **hinted).backbone(IMAGES), theirs(IMAGES))


def test_unknown_heads_are_asked_for():
    torch.save(timm.create_model("vit_tiny_patch16_224", embed_dim=128, num_heads=4, depth=1).state_dict(), "w.pt")
    with pytest.raises(UserError, match="do not tell how many attention heads"):
        opened("w.pt")
    with pytest.raises(UserError, match=r"Add model\.heads"):
        opened("w.pt", name="vit_tiny", depth=1)
    assert "give model.heads" in opened("w.pt", name="vit_tiny", width=128).warnings[0]
    assert not opened("w.pt", heads=4).warnings


def lightning(**parts):
    return {"epoch": 1, "state_dict": nn.ModuleDict(parts).state_dict(), "optimizer_states": [{"state": {}}]}


def children(network):
    return nn.Sequential(*list(network.children())[:-1])


def small_resnet():
    network = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
    network.fc = nn.Identity()
    return network


HEAD = nn.Linear(2, 2)
RESNET_FILES = {
    "lightly": lambda network: lightning(backbone=children(network), projection_head=HEAD),
    "lightly's BYOL": lambda network: lightning(backbone_momentum=children(small_resnet()), backbone=children(network)),
    "lightly's DINO": lambda network: lightning(student_backbone=small_resnet(), teacher_backbone=children(network)),
    "lightly's backbone alone": lambda network: children(network).state_dict(),
    "solo-learn": lambda network: lightning(backbone=network, classifier=HEAD, projector=HEAD),
    "solo-learn, early": lambda network: lightning(encoder=network, classifier=HEAD, projector=HEAD),
    "SimSiam": lambda network: {
        "state_dict": behind("module.encoder.", network.state_dict() | behind("fc.0.", HEAD.state_dict()))
        | behind("module.predictor.0.", HEAD.state_dict())
    },
}


@pytest.mark.parametrize("layout", RESNET_FILES)
def test_resnets_of_other_programs(layout):
    theirs = shaken(small_resnet())
    torch.save(RESNET_FILES[layout](theirs), "w.ckpt", _use_new_zipfile_serialization=layout != "SimSiam")
    assert_same(opened("w.ckpt", size=32).backbone(IMAGES), theirs(IMAGES))


@pytest.mark.full
def test_a_checkpoint_that_lightning_wrote():
    import pytorch_lightning
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead

    class SimCLR(pytorch_lightning.LightningModule):
        def __init__(self, lr=0.01):
            super().__init__()
            self.save_hyperparameters()
            self.backbone = children(torchvision.models.resnet18())
            self.projection_head = SimCLRProjectionHead(512, 8, 8)

        def training_step(self, images, _):
            return NTXentLoss()(*(self.projection_head(self.backbone(view).flatten(1)) for view in (images, -images)))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

    theirs = SimCLR()
    pytorch_lightning.Trainer(max_epochs=1, logger=False, accelerator="cpu").fit(theirs, [IMAGES])
    (checkpoint,) = Path("checkpoints").iterdir()
    assert_same(opened(checkpoint, size=32).backbone(IMAGES), theirs.eval().backbone(IMAGES).flatten(1))


@pytest.mark.parametrize(("layout", "padding"), [("solo-learn", 2), full("lightly", 1)])
def test_stems_for_cifar(layout, padding):
    theirs = torchvision.models.resnet18()
    theirs.conv1 = nn.Conv2d(3, 64, 3, padding=padding, bias=False)
    theirs.maxpool = theirs.fc = nn.Identity()
    content = RESNET_FILES[layout](shaken(theirs))
    torch.save(content, "w.ckpt")
    network = opened("w.ckpt", size=32)
    assert network.model.name == "resnet18"
    assert_same(network.backbone(IMAGES), theirs(IMAGES))


@pytest.mark.full
@pytest.mark.parametrize("arch", ["resnet34", "resnet101", "resnext50_32x4d", "wide_resnet50_2"])
def test_torchvisions_other_resnets(arch):
    theirs = torchvision.models.get_model(arch).eval()
    torch.save(theirs.state_dict(), "w.pth")
    theirs.fc = nn.Identity()
    assert_same(opened("w.pth", size=32).backbone(IMAGES), theirs(IMAGES))


def test_lightlys_masked_vit():
    theirs = shaken(timm.create_model("vit_tiny_patch16_224", num_classes=0, depth=1, img_size=32))
    state = behind("backbone.vit.", theirs.state_dict()) | {"backbone.mask_token": torch.ones(1, 1, 192)}
    torch.save({"state_dict": state | behind("decoder.", HEAD.state_dict())}, "w.ckpt")
    assert_same(opened("w.ckpt", size=32).backbone(IMAGES), theirs(IMAGES))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "bert"}, "its model_type is 'bert'"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "code.Net"}}, "its model_type is 'mine'"),
        ({"model_type": "vit", "hidden_act": "relu"}, "hidden_act='relu'"),
        ({"model_type": "vit", "num_channels": "four"}, "makes no sense"),
        ({"model_type": "vit", "patch_size": [8, 16]}, "is not square"),
        ({"model_type": "vit", "patch_size": 0}, "makes no sense"),
        ({"model_type": ["vit"]}, "makes no sense"),
        ({"architecture": "hf-hub:timm/resnet18"}, "has no 'hf-hub:timm/resnet18'"),
        ({"model_args": {"checkpoint_path": "other.pt"}}, "is set by sslrun"),
        ({"pretrained_cfg": {"std": [0, 1, 1]}}, "positive deviation"),
        ({"architecture": "test_convnext"}, "does not fit"),
    ],
)
def test_a_config_that_cannot_be_followed_is_named(changes, expected):
    timm_folder("w", "test_resnet")
    Path("w/code.py").write_text("open('ran', 'w')")
    edit_json("w/config.json", **changes)
    with pytest.raises(UserError, match=re.escape(expected)):
        opened("w")
    assert not Path("ran").exists()


def test_an_index_names_only_files_beside_it():
    Path("w").mkdir()
    Path("w/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(UserError, match="must name files beside it"):
        opened("w")
