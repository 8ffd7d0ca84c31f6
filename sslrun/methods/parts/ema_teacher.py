import copy

import torch
from torch import Tensor, nn

from sslrun.methods.config import MomentumConfig
from sslrun.models.lora import acting_parameters, remove_adapters
from sslrun.models.sync_batchnorm import batch_norms, running_statistics
from sslrun.schedules import Progress, cosine


class Teacher(nn.ModuleDict):
    """Holds frozen copies of a method's submodules, under their names, which follow them as a moving average.

    It never drops paths or units. Its BatchNorm uses the batch's statistics, or with `averaged_statistics`
    a moving average of the student's (Cai et al., "Exponential Moving Average Normalization", 2021).
    """

    def __init__(self, student: nn.Module, names: list[str], averaged_statistics: bool = False) -> None:
        super().__init__({name: copy.deepcopy(student.get_submodule(name)) for name in names})
        # The mean of A times the mean of B is not the mean of B A, so the teacher averages the merged weights.
        remove_adapters(self)
        self._averaged_statistics = averaged_statistics
        self.requires_grad_(False).train()

    def train(self, mode: bool = True) -> "Teacher":
        super().train(False)
        for layer in batch_norms(self):
            layer.training = mode and not self._averaged_statistics
        return self

    def follow(self, student: nn.Module, config: MomentumConfig, progress: Progress) -> None:
        """Move the copies toward the student's submodules, with the momentum of this step."""
        self.move(student, cosine(config.momentum, config.final_momentum, progress.fraction))

    def move(self, student: nn.Module, momentum: float) -> None:
        """Let the copies keep the share `momentum` of themselves, and take the rest from the student's submodules."""
        # Looked up each time: an engine may have replaced the tensors.
        students = nn.ModuleList(student.get_submodule(name) for name in self)
        torch._foreach_lerp_(list(self.parameters()), acting_parameters(students), 1 - momentum)
        if not self._averaged_statistics:
            return
        statistics = _float_statistics(self)
        if statistics:
            torch._foreach_lerp_(statistics, _float_statistics(students), 1 - momentum)


def _float_statistics(root: nn.Module) -> list[Tensor]:
    return [buffer for buffer in running_statistics(root) if buffer.is_floating_point()]
