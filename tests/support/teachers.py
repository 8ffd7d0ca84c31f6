"""Small networks to distil from, as files."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from sslrun.models.build import build_backbone
from sslrun.models.config import ViTConfig

TEACHER = ViTConfig("vit_tiny", patch_size=4, depth=2, width=32, heads=2)
TEACHER_SIZE = 24
TEACHER_MEAN = [0.5, 0.4, 0.3]
TEACHER_STD = [0.3, 0.4, 0.5]
_FOLDER = tempfile.TemporaryDirectory(prefix="sslrun-teachers-")


def teacher_backbone(seed=0):
    """Its weights are large enough for its outputs to depend on the image."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        backbone = build_backbone(TEACHER, TEACHER_SIZE).eval()
        for tensor in backbone.state_dict().values():
            tensor += 0.1 * torch.randn_like(tensor)
    return backbone


def write_teacher(path, seed=0):
    save_file(teacher_backbone(seed).state_dict(), path)


def small_teacher():
    """The overrides for a ViT with another width, grid, size and normalisation than any student of the tests."""
    path = Path(_FOLDER.name, "teacher.safetensors")
    if not path.exists():
        write_teacher(path)
    normalization = [f"teacher.mean={TEACHER_MEAN}", f"teacher.std={TEACHER_STD}"]
    keys = [f"teacher.weights={path}", "teacher.heads=2", f"teacher.size={TEACHER_SIZE}", "teacher.cache_views=0"]
    return keys + [key.replace(" ", "") for key in normalization]
