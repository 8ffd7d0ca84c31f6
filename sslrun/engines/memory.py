"""The memory that each engine holds on a rank, besides the activations."""

from dataclasses import dataclass

import torch

from sslrun.engines.buckets import largest_share, plan_buckets
from sslrun.engines.config import DistributedConfig


@dataclass(frozen=True)
class Footprint:
    """The sizes of a whole method's state, in bytes."""

    parameters: int
    gradients: int
    optimizer: int
    largest_unit: int
    outside_units: int
    itemsize: int
    checkpoint: int
    trainable_sizes: tuple[int, ...]
    """The number of elements in each trainable parameter."""
    roundable: int = 0
    """This much of `parameters` is a frozen teacher's that takes half the room, unless it is sharded."""

    def held(self, engine: str, config: DistributedConfig, ranks: int, on_gpu: bool) -> int:
        """Return the bytes on the device of the rank that holds the most, under `engine` with the keys of `config`."""
        if engine == "ddp":
            return self._held_by_ddp(config, ranks) - self.roundable // 2
        if engine == "sharded_ddp":
            return self._held_by_sharded_ddp(config, ranks) - self.roundable // 2
        return self._held_by_fsdp(config, ranks, on_gpu)

    @property
    def _state(self) -> int:
        return self.parameters + self.gradients + self.optimizer

    def _held_by_ddp(self, config: DistributedConfig, ranks: int) -> int:
        if ranks > 1 and not config.gradient_as_bucket_view:
            # The buckets are a second copy of the gradients.
            return self._state + self.gradients
        return self._state

    def _held_by_sharded_ddp(self, config: DistributedConfig, ranks: int) -> int:
        # A parameter has one owner, so on many ranks the largest share is far above the even one.
        weights = {str(place): torch.empty(size, device="meta") for place, size in enumerate(self.trainable_sizes)}
        share = largest_share(plan_buckets(weights, config.buffer_elements, ranks))
        owned = (self.gradients + self.optimizer) * share // sum(self.trainable_sizes)
        buckets = 0
        if ranks > 1:
            buckets = min(2 * config.buffer_elements * self.itemsize, self.gradients // 2)
        return self.parameters + owned + buckets

    def _held_by_fsdp(self, config: DistributedConfig, ranks: int, on_gpu: bool) -> int:
        shards = self._state // min(ranks, config.shard_ranks or ranks)
        if config.cpu_offload and on_gpu:
            shards = 0
        # The root, the running block and the next are whole, each with its gradient.
        whole_gradients = self.outside_units + 2 * self.largest_unit
        whole_parameters = self.parameters
        if config.reshard_after_forward:
            whole_parameters = whole_gradients
        return shards + whole_parameters + whole_gradients
