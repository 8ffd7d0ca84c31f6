"""Finds out, before any rank starts, what a run can do with patch features, and checks its masks."""

import inspect
from dataclasses import dataclass

from sslrun.config.schema import Config
from sslrun.data.loading.whole_images import Sizing
from sslrun.data.splits import Splits
from sslrun.errors import UserError
from sslrun.evaluation.patches.sizing import sizing_for
from sslrun.evaluation.patches.validation import MaskValidator
from sslrun.methods.registry import method_class
from sslrun.models.backbone import NoFeatureMaps


@dataclass(frozen=True)
class PatchPlan:
    masks: MaskValidator | None = None
    picture_sizing: Sizing | None = None
    """How the backbone takes the images whose patch features are drawn. With None, none are."""

    @property
    def warnings(self) -> list[str]:
        if self.masks is None:
            return []
        return self.masks.warnings


def plan_patches(config: Config, splits: Splits) -> PatchPlan:
    """Raise a UserError if there are masks that cannot be scored. All ranks that exist call this together."""
    if config.eval.every_steps == 0:
        return PatchPlan()
    masks = None
    if config.data.masks or config.data.val_masks:
        if not _passes_maps_on(config):
            raise UserError(
                f"val/miou needs patch features, and the forward of loss={config.loss.name} takes no maps_only.\n"
                "Pass that argument on to Method.forward, or leave out data.masks and data.val_masks."
            )
        masks = MaskValidator(splits, config.data, config.eval, config.model, config.seed)
    return PatchPlan(masks, _picture_sizing(config))


def _picture_sizing(config: Config) -> Sizing | None:
    if not config.monitor.patches or not _passes_maps_on(config):
        return None
    try:
        return sizing_for(config.model, config.data.size)
    except NoFeatureMaps:  # Nobody has asked for the picture, so its absence is no error.
        return None


def _passes_maps_on(config: Config) -> bool:
    """Return whether the method gives feature maps, which a user's does not if it replaces `forward` without them."""
    return "maps_only" in inspect.signature(method_class(config.loss.name).forward).parameters
