"""Small random networks in the files of their own libraries, and the ways to open and compare them."""

import json
from pathlib import Path

import timm
import torch

from sslrun.config.network import take_network
from sslrun.weights.network import load_network

TIMM_VIT = {"depth": 2, "embed_dim": 32, "num_heads": 2, "patch_size": 4}
DINOV3 = "vit_small_plus_patch16_dinov3_qkvb"


def shaken(network):
    """No tensor keeps a value that a new network would have too, and attention is far from uniform."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point() and "running_var" not in name:
            tensor += (0.02 if tensor.ndim == 4 else 0.2) * torch.randn(tensor.shape, generator=generator)
    return network.eval()


def opened(weights, size=None, **keys):
    """The network as `evaluate`, `embed` and `export` get it."""
    return load_network(take_network({"model": {"weights": str(weights), **keys}, "data": {"size": size}}))


def assert_same(ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() < 2e-5 * theirs.abs().max()


def timm_folder(folder, arch, mean=None, **options):
    """Return timm's model, which timm has saved as it does for the hub."""
    network = shaken(timm.create_model(arch, **options))
    if mean:
        network.pretrained_cfg["mean"] = mean
    timm.models.save_for_hf(network, folder, model_args=options, safe_serialization=True)
    network.reset_classifier(0)
    return network


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))
