"""Small trained networks to start from, as files."""

import functools

import torch
from safetensors.torch import save_file

from sslrun.models.build import build_backbone
from tests.support.methods import small
from tests.support.objects import config_of

NETWORKS = {
    "vit": ["model=vit_tiny", "model.width=64", "model.depth=3", "model.patch_size=4", "model.drop_path=0.2"],
    "convnet": ["model=convnet", "model.width=4"],
    "timm_vit": ["model=timm", "model.arch=test_vit", "model.options.patch_size=4", "model.options.depth=3"],
    "timm_resnet": ["model=timm", "model.arch=test_resnet"],
}


@functools.cache
def tensors_of(network):
    """No tensor is as a constructor makes it, so a test sees whether it came from the file."""
    torch.manual_seed(7)
    config = config_of(*NETWORKS[network], "data.size=16")
    state = build_backbone(config.model, 16).plain().state_dict()
    return {
        name: tensor + 0.05 * torch.rand_like(tensor) if tensor.is_floating_point() else tensor
        for name, tensor in state.items()
    }


def start(network, method="simclr"):
    """Write the weights into the working folder, and return the overrides that adapt them with a small method."""
    save_file(tensors_of(network), f"{network}.safetensors")
    loss = [key for key in small(method, vit=True) if key.startswith(("loss", "teacher"))]
    return [*loss, *NETWORKS[network], f"model.weights={network}.safetensors"]
