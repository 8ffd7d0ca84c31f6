"""Says which network a run's teacher is, without holding its tensors."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from sslrun.errors import UserError
from sslrun.models.backbone import Backbone
from sslrun.models.build import build_backbone
from sslrun.models.config import TRAINING_ONLY_KEYS, ModelConfig
from sslrun.runtime import comm
from sslrun.weights.config import NetworkChoice, NetworkRunConfig
from sslrun.weights.network import load_network


@dataclass(frozen=True)
class TeacherInput:
    """Says how the teacher's input follows from the student's channels in [0, 1]."""

    size: int
    channels: list[int]
    """For each of the teacher's channels, this names the student's."""
    mean: list[float]
    std: list[float]


@dataclass(frozen=True)
class TeacherSpec:
    """Rank 0 finds all this out once, before the training starts, and every rank gets it."""

    model: ModelConfig
    """Its `weights` names the very checkpoint, file or commit."""
    input: TeacherInput
    checksum: str
    """This is the SHA-256 of the tensors."""
    parameters: int
    feature_dim: int
    map_shape: list[int] | None
    """The last feature map has this width and these rows and columns. It is None if the method uses no patches."""
    student_patch_dim: int

    @property
    def architecture(self) -> dict[str, Any]:
        """Return the keys that decide, beside the tensors, what the teacher computes."""
        left_out = ("weights", *TRAINING_ONLY_KEYS)
        return {key: value for key, value in asdict(self.model).items() if key not in left_out}

    def backbone(self) -> Backbone:
        """Build the teacher on the CPU. Only on rank 0 does it hold its weights, which the caller sends to the rest."""
        if comm.rank():
            with torch.random.fork_rng(devices=[]):
                return build_backbone(self.model, self.input.size)
        cure = "Keep the teacher as it is while the run lasts."
        try:
            network = load_network(NetworkChoice(NetworkRunConfig(), self.model, self.input.size))
        except UserError as error:
            raise UserError(f"teacher.weights: {self.model.weights!r} can no longer be read.\n{cure}") from error
        if network.checksum != self.checksum:
            raise UserError(f"teacher.weights: {self.model.weights!r} has changed since this command began.\n{cure}")
        return network.backbone
