"""The methods that `loss=` can select. A line here also enrols a method in the parity and resume tests."""

from sslrun.errors import UserError, not_an_option
from sslrun.methods.barlow_twins import BarlowTwins
from sslrun.methods.base import Method
from sslrun.methods.byol import BYOL
from sslrun.methods.deepcluster_v2 import DeepClusterV2
from sslrun.methods.dino import DINO
from sslrun.methods.dinov2 import DINOv2
from sslrun.methods.distill import Distill
from sslrun.methods.ibot import IBOT
from sslrun.methods.ijepa import IJEPA
from sslrun.methods.jigsaw import Jigsaw
from sslrun.methods.lejepa import LeJEPA
from sslrun.methods.mae import MAE
from sslrun.methods.moco_v2 import MoCoV2
from sslrun.methods.moco_v3 import MoCoV3
from sslrun.methods.npid import NPID
from sslrun.methods.pirl import PIRL
from sslrun.methods.rotnet import RotNet
from sslrun.methods.simclr import SimCLR
from sslrun.methods.simsiam import SimSiam
from sslrun.methods.supervised import Supervised
from sslrun.methods.swav import SwAV
from sslrun.methods.vicreg import VICReg
from sslrun.models.config import ViTConfig
from sslrun.models.registry import MODEL_CONFIGS
from sslrun.plugins import is_plugin, plugin_class

METHODS: dict[str, type[Method]] = {
    "simclr": SimCLR,
    "moco_v2": MoCoV2,
    "moco_v3": MoCoV3,
    "byol": BYOL,
    "simsiam": SimSiam,
    "swav": SwAV,
    "barlow_twins": BarlowTwins,
    "vicreg": VICReg,
    "dino": DINO,
    "dinov2": DINOv2,
    "mae": MAE,
    "lejepa": LeJEPA,
    "rotnet": RotNet,
    "supervised": Supervised,
    "distill": Distill,
    "ibot": IBOT,
    "ijepa": IJEPA,
    "jigsaw": Jigsaw,
    "npid": NPID,
    "pirl": PIRL,
    "deepcluster_v2": DeepClusterV2,
}


def method_class(name: str) -> type[Method]:
    """Return the built-in method of this name, or a user's for a dotted name."""
    if is_plugin(name):
        return plugin_class("loss.name", name, Method)
    if name not in METHODS:
        raise not_an_option("loss", name, METHODS)
    return METHODS[name]


def require_fitting_model(loss: str, model: str) -> None:
    if method_class(loss).needs_vit and MODEL_CONFIGS.get(model) is not ViTConfig:
        raise UserError(
            f"loss={loss} masks patches, so it needs one of sslrun's ViTs, and not model={model}.\n"
            "Use model=vit_mini, vit_tiny, vit_small or vit_base, or the weights of a ViT. "
            "Of timm's models, the plain ViTs, DINOv2 and DINOv3 will do."
        )
