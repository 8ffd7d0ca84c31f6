"""The network that `evaluate`, `embed`, `export` and the Python API work on."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch

from sslrun.interop.config import NetworkChoice
from sslrun.interop.preprocessing import Preprocessing
from sslrun.interop.runs import read_run
from sslrun.models.backbone import Backbone
from sslrun.models.build import build_backbone
from sslrun.models.config import ModelConfig


@dataclass
class Network:
    backbone: Backbone
    """On the CPU, in fp32 and in eval mode."""
    model: ModelConfig
    """Builds and loads the same backbone again: its `weights` names the very checkpoint or file."""
    preprocessing: Preprocessing
    report: str
    """What was loaded, for the user."""
    warnings: list[str]
    step: int | None
    """Of a run's checkpoint."""


def load_network(choice: NetworkChoice) -> Network:
    from safetensors.torch import load_file

    from sslrun.interop.weights import Weights

    if choice.model is None:
        weights = read_run(Path(str(choice.run.dir)), choice.run.checkpoint)
        assert weights.model is not None
        model = dataclasses.replace(weights.model, weights=weights.path)
    else:
        model = choice.model
        weights = Weights(load_file(model.weights), model.weights, "a file") if model.weights else None
    given = {key: value for key in ("size", "mean", "std") if (value := getattr(choice, key)) is not None}
    own = (weights and weights.preprocessing) or Preprocessing()
    preprocessing = dataclasses.replace(own, **given)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(choice.seed)
        backbone = build_backbone(model, own.size if choice.model is None else preprocessing.size)
    if weights is None:
        return Network(backbone.eval(), model, preprocessing, f"{model.name}, untrained", [], None)
    backbone.load_state_dict({k: v for k, v in weights.tensors.items() if not k.startswith("fc.")})
    report = f"Loaded {weights.kind} from {weights.path}"
    return Network(backbone.eval(), model, preprocessing, report, weights.warnings, weights.step)
