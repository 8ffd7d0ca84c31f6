"""Collectives over all ranks. Each also works in a lone process, where it sends nothing.

Sample i of a global batch belongs to rank i % world_size. So the first m samples of every rank are
together the first m * world_size of the batch, on any number of ranks.
"""

import contextlib
import datetime
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sslrun.errors import UserError
from sslrun.runtime import hardware

Rows = TypeVar("Rows", Tensor, np.ndarray)

_alone = False
_temporary_groups: list[dist.ProcessGroup] | None = None
all_gather_into_one = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # Renamed after torch 2.11.


def world_size() -> int:
    if _alone or not dist.is_initialized():
        return 1
    return dist.get_world_size()


def rank() -> int:
    if world_size() == 1:
        return 0
    return dist.get_rank()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Act as the only rank, for a batch that is whole on this one."""
    global _alone
    before = _alone
    _alone = True
    try:
        yield
    finally:
        _alone = before


def new_group(
    timeout_s: float, backend: str | None = None, members: list[list[int]] | None = None
) -> dist.ProcessGroup:
    """Return a group whose collectives keep an order of their own: of all ranks, or this rank's among `members`."""
    timeout = datetime.timedelta(seconds=timeout_s)
    members = members or [list(range(world_size()))]
    hardware.require_descriptors_for_group(len(members[0]))
    group, _ = dist.new_subgroups_by_enumeration(members, timeout, backend)
    assert isinstance(group, dist.ProcessGroup)
    if _temporary_groups is not None:
        _temporary_groups.append(group)
    return group


@contextlib.contextmanager
def temporary_groups() -> Iterator[None]:
    """Free the sockets and the GPU memory of the groups made inside, for a process that trains several runs.

    After an error the groups stay, because ending one would wait for its unfinished collectives.
    """
    global _temporary_groups
    groups: list[dist.ProcessGroup] = []
    _temporary_groups = groups
    try:
        yield
    finally:
        _temporary_groups = None
    for group in groups:
        dist.destroy_process_group(group)


def own_rows(rows: Rows) -> Rows:
    """Return this rank's share of a global batch."""
    return rows[rank() :: world_size()]


def largest(*values: int) -> list[int]:
    """Return each value's maximum over the ranks. It travels between the hosts, so no GPU has to wait."""
    return largest_later(*values)()


def largest_later(*values: int) -> Callable[[], list[int]]:
    """Start `largest` and return at once, with the function that waits for its result."""
    if world_size() == 1:
        return lambda: [int(value) for value in values]
    tensor = torch.tensor(values, dtype=torch.int64)
    work = dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True)

    def result() -> list[int]:
        assert work is not None
        work.wait()
        return tensor.tolist()

    return result


def barrier() -> None:
    """Wait until the hosts of all ranks are here, without waiting for any GPU."""
    largest(0)


def sum_(tensor: Tensor) -> Tensor:
    """Sum over the ranks, in place and without gradient."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def stack(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Return every rank's tensor along a new first dimension, without gradient."""
    ranks = world_size() if group is None else group.size()
    stacked = tensor.new_empty(ranks, *tensor.shape)
    if len(stacked) > 1:
        # The list form of all_gather would cost the host a copy for each rank.
        all_gather_into_one(stacked.view(-1), tensor.detach().contiguous().view(-1), group)
    else:
        stacked[0] = tensor.detach()
    return stacked


def gather_text(text: str, group: dist.ProcessGroup | None = None) -> list[str]:
    """Return every rank's string. torch's object collectives would unpickle what arrives."""
    encoded = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
    lengths = stack(torch.tensor([len(encoded)]), group)[:, 0].tolist()
    padded = torch.from_numpy(np.pad(encoded, (0, max(lengths) + 1 - len(encoded))))
    rows = zip(stack(padded, group).numpy(), lengths, strict=True)
    return [row[:length].tobytes().decode(errors="surrogatepass") for row, length in rows]


def gather_items(own: list[Any]) -> list[Any]:
    """Return the items of all ranks' lists, in the order of the ranks. JSON must be able to hold them."""
    return [item for text in gather_text(json.dumps(own)) for item in json.loads(text)]


def texts_on_first_rank(text: str, group: dist.ProcessGroup) -> list[str]:
    """Return every rank's string on rank 0, and nothing elsewhere. No string may end in a zero byte."""
    encoded = text.encode(errors="surrogatepass")
    length = torch.tensor([len(encoded) + 1])
    dist.all_reduce(length, dist.ReduceOp.MAX, group)
    padded = torch.frombuffer(bytearray(encoded.ljust(int(length), b"\0")), dtype=torch.uint8)
    if group.rank():
        dist.gather(padded, dst=0, group=group)
        return []
    rows = [torch.empty_like(padded) for _ in range(group.size())]
    dist.gather(padded, rows, dst=0, group=group)
    return [row.numpy().tobytes().rstrip(b"\0").decode(errors="surrogatepass") for row in rows]


def from_first_rank(produce: Callable[[], bytes]) -> bytes:
    """Call `produce` on rank 0 alone, and return its result or raise its UserError on all ranks."""
    if world_size() == 1:
        return produce()
    data = b""
    refused = False
    if rank() == 0:
        try:
            data = produce()
        except UserError as error:
            data = str(error).encode(errors="surrogatepass")
            refused = True
    length, anyone_refused = largest(len(data), refused)
    buffer = torch.frombuffer(bytearray(data.ljust(length + 1)), dtype=torch.uint8)
    dist.broadcast(buffer, 0)
    data = buffer.numpy()[:length].tobytes()
    if anyone_refused:
        raise UserError(data.decode(errors="surrogatepass"))
    return data


def json_from_first_rank(produce: Callable[[], Any]) -> Any:
    """Do as `from_first_rank`, for a result that JSON can hold."""
    return json.loads(from_first_rank(lambda: json.dumps(produce()).encode()))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return stack(rows).transpose(0, 1).flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Every rank's loss depends on our rows, so their gradients add up before we take our share.
        return own_rows(sum_(grad.clone(memory_format=torch.contiguous_format)))


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return sum_(tensor.clone(memory_format=torch.contiguous_format)) / world_size()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Mean.forward(ctx, grad)


def gather(rows: Tensor) -> Tensor:
    """Return all ranks' rows in the order of the global batch, with gradient."""
    if world_size() == 1:
        return rows
    return _Gather.apply(rows)


def mean(tensor: Tensor) -> Tensor:
    """Return the mean over the ranks, with gradient. It turns a local batch statistic into the global one."""
    if world_size() == 1:
        return tensor
    return _Mean.apply(tensor)
