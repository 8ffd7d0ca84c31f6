"""The network that `evaluate`, `embed`, `export` and the Python API work on."""

import dataclasses
import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch

from sslrun.data.images.pixel_format import PixelFormat
from sslrun.errors import UserError
from sslrun.models.backbone import Backbone
from sslrun.models.build import build_backbone, is_foreign
from sslrun.models.config import HUB_PREFIX, ModelConfig, ViTConfig, in_whole_patches
from sslrun.models.dry_run import try_side
from sslrun.weights.config import NetworkChoice
from sslrun.weights.from_run import read_run
from sslrun.weights.load import backbone_with, following_weights, read_weights
from sslrun.weights.preprocessing import Preprocessing
from sslrun.weights.weights import Weights


@dataclass
class Network:
    backbone: Backbone
    """It is on the CPU, in fp32 and in eval mode."""
    model: ModelConfig
    """It builds and loads the same backbone again: its `weights` names the very checkpoint, file or commit."""
    preprocessing: Preprocessing
    report: str
    """It tells the user what was loaded."""
    warnings: list[str]
    step: int | None
    """It is the step of a run's checkpoint, and None for any other source."""

    @functools.cached_property
    def checksum(self) -> str:
        """Return a hash of the tensors as loaded, because another network may have taken the place of a file."""
        digest = hashlib.sha256()
        for tensor in self.backbone.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()


def load_network(choice: NetworkChoice) -> Network:
    """Build the chosen backbone and load its weights, without changing torch's random state."""
    weights, model = _read(choice)
    if choice.pixel_format is not None:
        model = _for_channels_of(choice.pixel_format, model)
    preprocessing = _preprocessing(choice, weights, model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(choice.seed)
        if weights is None:
            backbone = build_backbone(model, preprocessing.size)
            report = "The network is untrained."
        else:
            backbone, report = backbone_with(weights, model, preprocessing.size)
            model = following_weights(model, weights.tensors)
    backbone.eval()
    _require_one_for_each_channel(preprocessing, model)
    if is_foreign(model):
        try_side(backbone, preprocessing.size, "data.size", "Choose another data.size.")
    report += f"\nInput: {preprocessing}."
    if weights is None:
        return Network(backbone, model, preprocessing, report, warnings=[], step=None)
    return Network(backbone, model, preprocessing, report, weights.warnings, weights.step)


def _read(choice: NetworkChoice) -> tuple[Weights | None, ModelConfig]:
    """Return the weights, if there are any, and the model, in which a run is replaced by its very checkpoint."""
    model = choice.model
    if model is None:
        weights = read_run(Path(str(choice.run.dir)), choice.run.checkpoint)
        assert weights.model is not None
        model = weights.model
    elif model.weights:
        weights = read_weights(model, choice.size)
    else:
        return None, dataclasses.replace(model)
    if weights.model is None and not weights.path.startswith(HUB_PREFIX):
        return weights, dataclasses.replace(model)
    return weights, dataclasses.replace(model, weights=weights.path)


def _preprocessing(choice: NetworkChoice, weights: Weights | None, model: ModelConfig) -> Preprocessing:
    """Return the preprocessing of the weights, or else the default, with the keys that the user gave."""
    known = Preprocessing()
    if weights is not None and weights.preprocessing is not None:
        known = weights.preprocessing
    size = known.size
    if isinstance(model, ViTConfig) and model.patch_size:
        size = in_whole_patches(size, model.patch_size)
    pixel_format = choice.pixel_format or known.pixel_format
    if known.channel_count != model.in_channels:
        known = Preprocessing(mean=[0.0] * model.in_channels, std=[1.0] * model.in_channels)
    return Preprocessing(choice.size or size, choice.mean or known.mean, choice.std or known.std, pixel_format)


def _for_channels_of(pixel_format: PixelFormat, model: ModelConfig) -> ModelConfig:
    rgb_channels = list(pixel_format.rgb_channels) if pixel_format.rgb_channels else None
    return dataclasses.replace(model, in_channels=pixel_format.channel_count, rgb_channels=rgb_channels)


def _require_one_for_each_channel(preprocessing: Preprocessing, model: ModelConfig) -> None:
    for key, values in {"data.mean": preprocessing.mean, "data.std": preprocessing.std}.items():
        if len(values) != model.in_channels:
            raise UserError(
                f"{key} has {len(values)} values, and the network takes {model.in_channels} channels.\n"
                "Give one for each channel, or leave it out."
            )
