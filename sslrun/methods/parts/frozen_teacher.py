"""What a method sees of the network in the `teacher` section, whether that runs in each step or was cached."""

import abc
from typing import NamedTuple

from torch import Tensor, nn

from sslrun.data.batch import Batch


class TeacherOutputs(NamedTuple):
    """Holds the teacher's outputs for one view of a batch. They have no gradient."""

    features: Tensor
    """These are [n, feature_dim]."""
    patches: Tensor | None
    """These are [n, rows, columns, patch_dim], laid over the view. They are None unless the method uses patches."""
    covered: Tensor | None
    """This is [n, rows, columns]: 1 where the teacher has seen the patch, and 0 where it lies outside a cached view."""


class FrozenTeacher(nn.Module, abc.ABC):
    """A method with `needs_teacher` gets one, keeps it as a submodule, and calls it in `encode`.

    Checkpoints leave its tensors out.
    """

    feature_dim: int
    patch_dim: int | None
    """It is None unless the method uses patches."""
    student_patch_dim: int
    """The student's last feature map has this width, if the method uses patches."""

    @abc.abstractmethod
    def forward(self, batch: Batch, view: int = 0, grid: int | None = None) -> TeacherOutputs:
        """Return the outputs for this view. The patches are resized to `grid` rows and columns, if it is given."""


def teacher_prefixes(root: nn.Module) -> tuple[str, ...]:
    """Return the prefixes of the names of the tensors that belong to a frozen teacher."""
    modules = root.named_modules(remove_duplicate=False)
    return tuple(f"{name}." for name, module in modules if isinstance(module, FrozenTeacher))
