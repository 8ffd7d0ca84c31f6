from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def held_bytes(parameters: list[Tensor], optimizer: torch.optim.Optimizer) -> dict[str, int]:
    """The storage behind a rank's parameters, gradients and optimizer state. Views of one storage count once."""
    state = [value for values in optimizer.state.values() for value in values.values() if torch.is_tensor(value)]
    return {
        "parameters": _storage_bytes(parameters),
        "gradients": _storage_bytes(weight.grad for weight in parameters if weight.grad is not None),
        "optimizer": _storage_bytes(state),
    }


def _storage_bytes(tensors: Iterable[Tensor]) -> int:
    storages = [(tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
