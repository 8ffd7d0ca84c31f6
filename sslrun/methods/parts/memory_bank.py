"""One remembered embedding for each training image."""

from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.methods.config import MethodConfig
from sslrun.runtime import comm
from sslrun.settings import setting

_SCALE = 2**15 - 1
_ROWS_AT_ONCE = 2**14


@dataclass
class BankConfig(MethodConfig):
    output_dim: int = setting("The embeddings, and so the rows of the memory bank, have this width.", at_least=2)
    _: KW_ONLY  # So that a subclass may add keys without a default.
    images: int = setting(
        "The memory bank has a row for each of this many images. It follows from the training images.", 1, at_least=1
    )


class MemoryBank(nn.Module):
    """Holds a unit vector for each training image, at first a random one. All ranks hold the same.

    A value is a whole number of 16 bits, in steps of 3e-5. That takes 333 MB for 1.3 million images and 128 dimensions,
    and sums of rows are exact in any order. The bank refuses to work in a validation, whose indices mean other images.
    """

    storage: Tensor

    def __init__(self, images: int, dim: int) -> None:
        super().__init__()
        # As bytes, because neither gloo nor NCCL can send integers of 16 bits.
        self.register_buffer("storage", torch.empty(images, 2 * dim, dtype=torch.uint8))
        for block in self.integers().split(_ROWS_AT_ONCE):
            block.copy_(_rounded(torch.randn(block.shape)))

    def __len__(self) -> int:
        return len(self.storage)

    def integers(self) -> Tensor:
        """Return the rows themselves, [images, dim] in int16. They are unit vectors times a common factor."""
        if not self.training:
            raise RuntimeError("A validation must not use the memory bank. Give the method a `validation_loss`.")
        return self.storage.view(torch.int16)

    def read(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the unit vectors [n, dim] of the images with these `indices` [n]."""
        return self.integers().index_select(0, indices).to(dtype) / _SCALE

    def write(self, indices: Tensor, embeddings: Tensor, momentum: float = 0.0) -> None:
        """Move the rows of the global batch to its embeddings. Each rank gives its own `indices` [n] and [n, dim].

        A row keeps the share `momentum` of itself. An image can be in a batch twice, in place of an unreadable one.
        Its row then moves once, to the embedding that comes first in the global batch.
        """
        indices = comm.gather(indices)
        new = F.normalize(comm.gather(embeddings), dim=1)
        in_order, places = indices.sort(stable=True)
        first_places = places[torch.searchsorted(in_order, indices)]
        mixed = new[first_places].lerp(self.read(indices, new.dtype), momentum)
        self.integers().index_copy_(0, indices, _rounded(mixed))


def _rounded(vectors: Tensor) -> Tensor:
    return (F.normalize(vectors, dim=1) * _SCALE).round().to(torch.int16)
