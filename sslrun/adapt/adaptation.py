"""Applies the `adapt` section to a method, from outside, so that every method can adapt."""

from collections.abc import Callable

from sslrun.adapt.anchor import attach_anchor
from sslrun.adapt.config import AdaptConfig
from sslrun.adapt.first_layer import trained_first_weights
from sslrun.adapt.freezing import choose_what_trains, trained_blocks
from sslrun.methods.base import Method
from sslrun.models.backbone import Backbone
from sslrun.optim.groups import Treatment

_BACKBONE = "backbone."


def adapted_method(
    config: AdaptConfig, backbone: Backbone, image_size: int, build: Callable[[Backbone], Method]
) -> Method:
    """Return the method that `build` makes of the backbone, with its frozen parts, its adapters and its anchor."""
    if not config.enabled:
        return build(backbone)
    # This comes first, so that a teacher's BatchNorm is frozen where the student's is.
    choose_what_trains(config, backbone, image_size)
    method = build(backbone)
    if config.name != "full":
        # Their gradient would have to pass through all frozen blocks.
        for name in method.input_parameters:
            method.get_parameter(name).requires_grad_(False)
    if config.anchor:
        attach_anchor(config, method, trained_blocks(config, backbone))
    return method


def adapted_treatments(config: AdaptConfig, method: Method, treatments: dict[str, Treatment]) -> dict[str, Treatment]:
    """Return the treatments with the heads' higher rate, and with the backbone waiting for the heads."""
    if not config.enabled:
        return treatments
    start = _head_warmup_fraction(config, method)
    first = trained_first_weights(method)
    adapted = {}
    for name, treatment in treatments.items():
        if name in first and config.first_layer_lr_factor is not None:
            # Layer-wise decay would all but stop it, and MoCo v3's `optim.patch_lr_factor` altogether.
            adapted[name] = treatment._replace(start_fraction=start, lr_factor=config.first_layer_lr_factor)
        elif name.startswith(_BACKBONE):
            adapted[name] = treatment._replace(start_fraction=start)
        else:
            adapted[name] = treatment._replace(lr_factor=treatment.lr_factor * config.head_lr_factor)
    return adapted


def _head_warmup_fraction(config: AdaptConfig, method: Method) -> float:
    trained = [name for name, weight in method.named_parameters() if weight.requires_grad]
    if all(name.startswith(_BACKBONE) for name in trained):
        return 0.0
    return config.head_warmup_fraction


def what_trains(config: AdaptConfig, method: Method, total_steps: int) -> str:
    """Return the log's line on what the adaptation trains."""
    backbone = method.backbone
    blocks = f"the last {trained_blocks(config, backbone)} of {len(backbone.units())} blocks"
    part = {"full": "the whole backbone", "last_blocks": blocks, "lora": f"adapters of rank {config.rank} in {blocks}"}
    if config.first_layer and config.name != "full":
        part[config.name] += ", and the first layer"
    trained = sum(weight.numel() for weight in backbone.parameters() if weight.requires_grad)
    line = f"adapt={config.name} trains {part[config.name]} ({trained:,} parameters)"
    waiting = Treatment(False, start_fraction=_head_warmup_fraction(config, method)).first_step(total_steps)
    if waiting:
        line += f" after step {waiting:,}, and until then the heads alone"
    if config.anchor:
        return f"{line}, anchored to the start with weight {config.anchor:g}."
    return f"{line}, without an anchor."
