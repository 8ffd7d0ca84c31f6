"""A small local model in place of each that the manual takes from the hub, so that its examples run, and offline."""

import json
import re
from pathlib import Path

from safetensors.torch import save_file

from sslrun.models.config import ResNetConfig, ViTConfig
from sslrun.weights.config import NetworkChoice, NetworkRunConfig
from sslrun.weights.in_transformers.choose import in_transformers
from sslrun.weights.network import load_network

_VIT = ViTConfig("vit_tiny", patch_size=8, depth=4, width=32, heads=2, layer_scale=1.0, position_antialias=False)
_RESNET = ResNetConfig("resnet18", stem="standard")

STAND_INS = {
    "facebook/dinov2-small": _VIT,
    "google/vit-base-patch16-224": _VIT,
    "microsoft/resnet-50": _RESNET,
    "timm/resnet18.a1_in1k": _RESNET,
    "timm/resnet50.a1_in1k": _RESNET,
}
"""Only names that exist belong here. tests/weights downloads real models."""


def with_stand_ins(code):
    return re.sub(r"hf://([\w.-]+/[\w.-]+)(@\w+)?", lambda match: _stand_in(match[1]), code)


def _stand_in(name):
    assert name in STAND_INS, f"check that the hub has {name}, and add it to tests/manual/hub.py"
    folder = Path("hub", name)
    if not folder.exists():
        model = in_transformers(load_network(NetworkChoice(NetworkRunConfig(), STAND_INS[name], size=32)))
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(model.config | {"image_size": 32}))
        save_file({key: tensor.clone() for key, tensor in model.tensors.items()}, folder / "model.safetensors")
    return str(folder)
