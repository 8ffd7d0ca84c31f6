"""Decides how the schedules apply to each parameter."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from sslrun.errors import UserError
from sslrun.models.backbone import Backbone
from sslrun.optim.config import OptimConfig

_LIKE_BIASES = ("_token", "pos_embed", "pos_embedding", "layer_scale", "logit_scale", "position_bias_table")


class Treatment(NamedTuple):
    decayed: bool
    lr_factor: float = 1.0
    constant_lr: bool = False
    start_fraction: float = 0.0
    """The parameter waits for this share of the steps, and its learning rate's schedule spans the rest."""

    def first_step(self, total_steps: int) -> int:
        """Return the number, from 0, of the first step that updates the parameter."""
        return int(self.start_fraction * total_steps)


def is_layer_weight(name: str, parameter: Tensor) -> bool:
    """Return whether this is a layer's weight, and not a vector, or a token, a scale or positions of any shape."""
    return parameter.ndim > 1 and not name.endswith(_LIKE_BIASES)


def decays(name: str, parameter: Tensor, decayed: str = "weights") -> bool:
    """Return whether weight decay applies, under this value of `optim.decayed`."""
    if decayed == "weights":
        return is_layer_weight(name, parameter)
    return decayed == "all" or parameter.ndim > 1


def modules_of(root: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Return, for each of these parameters, the name of the root's child to which it counts."""
    modules = {name: name.partition(".")[0] for name in names}
    return modules | dict.fromkeys(_counted_to_backbone(root), "backbone")


def _counted_to_backbone(root: nn.Module) -> tuple[str, ...]:
    """Return a method's own parameters, such as a mask token, that train like its backbone's first layer."""
    return getattr(root, "backbone_parameters", ())


def treatments(config: OptimConfig, root: nn.Module) -> dict[str, Treatment]:
    """Return the treatment of each of the root's parameters, by name."""
    for module in config.constant_lr:
        if module not in dict(root.named_modules()):
            known = ", ".join(name for name, _ in root.named_children())
            raise UserError(f"optim.constant_lr: the method has no submodule {module!r}.\nIt has: {known}.")
    heights = _blocks_above(root)
    result = {}
    for name, parameter in root.named_parameters():
        factor = config.layer_decay ** heights.get(name, 0)
        if not is_layer_weight(name, parameter):
            factor *= config.bias_lr_factor
        if ".patch_embed." in name:
            factor *= config.patch_lr_factor
        constant_lr = any(name.startswith(f"{module}.") for module in config.constant_lr)
        result[name] = Treatment(decays(name, parameter, config.decayed), factor, constant_lr)
    return result


def _blocks_above(root: nn.Module) -> dict[str, int]:
    """Return layer-wise decay's exponents: 1 in a backbone's last block, and one more than the blocks in its stem."""
    heights: dict[str, int] = {}
    for prefix, backbone in root.named_modules():
        if not isinstance(backbone, Backbone):
            continue
        units = backbone.units()
        height_in_a_block = {}
        for index, unit in enumerate(units):
            for weight in unit.parameters():
                height_in_a_block[id(weight)] = len(units) - index
        height_between_blocks = len(units) + 1
        if prefix == "backbone":
            heights |= dict.fromkeys(_counted_to_backbone(root), height_between_blocks)
        for name, weight in backbone.named_parameters(prefix):
            if id(weight) in height_in_a_block:
                heights[name] = height_in_a_block[id(weight)]
                height_between_blocks = heights[name] - 1  # What follows a block goes with the next.
            else:
                heights[name] = height_between_blocks
    return heights
