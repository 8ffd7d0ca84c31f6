"""How the schedules apply to each parameter."""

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


def decays(name: str, parameter: Tensor) -> bool:
    """Norms and biases are vectors; tokens, scales and position embeddings act as such, whatever their shape."""
    return parameter.ndim > 1 and not name.endswith(_LIKE_BIASES)


def treatments(config: OptimConfig, root: nn.Module) -> dict[str, Treatment]:
    """By the name of each of the root's parameters."""
    for module in config.constant_lr:
        if module not in dict(root.named_modules()):
            known = ", ".join(name for name, _ in root.named_children())
            raise UserError(f"optim.constant_lr: the method has no submodule {module!r}.\nIt has: {known}.")
    heights = _blocks_above(root)
    result = {}
    for name, parameter in root.named_parameters():
        decayed = decays(name, parameter)
        factor = config.layer_decay ** heights.get(name, 0) * (1 if decayed else config.bias_lr_factor)
        factor *= config.patch_lr_factor if ".patch_embed." in name else 1
        result[name] = Treatment(decayed, factor, any(name.startswith(f"{module}.") for module in config.constant_lr))
    return result


def _blocks_above(root: nn.Module) -> dict[str, int]:
    """Layer-wise decay's exponent: 1 in a backbone's last block, and one more than the blocks in its stem."""
    heights = {}
    for prefix, backbone in root.named_modules():
        if isinstance(backbone, Backbone):
            units = backbone.units()
            inside = {
                id(weight): len(units) - place for place, unit in enumerate(units) for weight in unit.parameters()
            }
            outside = len(units) + 1
            for name, weight in backbone.named_parameters(prefix):
                heights[name] = inside.get(id(weight), outside)
                if id(weight) in inside:  # What follows a block goes with the next.
                    outside = heights[name] - 1
    return heights
