from dataclasses import dataclass
from typing import Any

from sslrun.errors import UserError
from sslrun.settings import Section, setting

PRETRAINED = "pretrained"
HUB_PREFIX = "hf://"
RGB = 3
"""Ordinary images, and most published weights, have this many channels."""

VIT_WIDTHS = {"vit_tiny": 192, "vit_small": 384, "vit_base": 768}
HEAD_WIDTH = 64
"""An attention head has this width, unless `model.heads` says otherwise."""

TRAINING_ONLY_KEYS = ("init", "drop_path_uniform", "position_offset")
"""These keys of a ViT do not alter what trained weights compute, so exports and teachers leave them out."""


def in_whole_patches(side: int, patch_size: int) -> int:
    """Return the multiple of the patch size that is nearest to `side`."""
    return max(1, round(side / patch_size)) * patch_size


@dataclass
class _Named(Section):
    name: str = setting("This names the backbone, and `model=NAME` sets it.")


@dataclass(kw_only=True)  # So that a subclass may add keys without a default.
class ModelConfig(_Named):
    weights: str | None = setting(
        "The backbone starts from these weights: hf://OWNER/NAME on the Hugging Face hub, with @REVISION if wanted; "
        "a file; the folder of a model, a run or a checkpoint; or `pretrained` to download the model's own.",
        None,
        text=True,
    )
    in_channels: int = setting(
        "The backbone takes this many channels. It follows from the images and `data.channels`.",
        RGB,
        at_least=1,
        at_most=256,
    )
    rgb_channels: list[int] | None = setting(
        "These of the backbone's channels get the filters for red, green and blue of RGB weights; with null, the "
        "filters read the mean of all channels, unless there are three. It follows from `data.rgb_bands`.",
        None,
        at_least=0,
        length=RGB,
    )

    @property
    def changes_rgb_filters(self) -> bool:
        """Return whether the first layer of RGB weights has to be rearranged for this backbone."""
        return self.in_channels != RGB or self.rgb_channels not in (None, list(range(RGB)))


@dataclass
class ConvNetConfig(ModelConfig):
    width: int = setting(
        "The convnet's first layer has this many channels, and each further layer doubles them.", 32, at_least=1
    )


@dataclass
class ResNetConfig(ModelConfig):
    stem: str = setting(
        "A ResNet's `small` stem is a 3x3 convolution without stride or pooling. `auto` takes it up to 64 pixels, "
        "unless `model.weights` has another. `small_padded` is solo-learn's, with a padding of 2.",
        "auto",
        choices=("auto", "small", "small_padded", "standard"),
    )
    zero_init_residual: bool = setting("Start each residual branch of the ResNet at zero.", False)


@dataclass
class ViTConfig(ModelConfig):
    patch_size: int | None = setting(
        "The ViT's patches have this side in pixels; null takes that of `model.weights`, "
        "or 4 up to 32 pixels, 8 up to 96 and 16 above.",
        None,
        at_least=1,
    )
    depth: int = setting("The ViT has this many transformer blocks.", 12, at_least=1)
    width: int | None = setting(
        "The ViT's tokens have this width; null takes 192, 384 or 768 by the model's name.", None, at_least=1
    )
    registers: int = setting(
        "The ViT gets this many register tokens, which have no position, as in DINOv2.", 0, at_least=0
    )
    layer_scale: float | None = setting(
        "LayerScale multiplies each residual branch by a learned factor that starts at this value; null leaves it out.",
        None,
        above=0,
    )
    sincos: bool = setting("Use fixed sine-cosine position embeddings, as MAE and MoCo v3 do.", False)
    drop_path: float = setting(
        "Stochastic depth drops a residual branch with a chance that rises to this value at the last block.",
        0.0,
        at_least=0,
        below=1,
    )
    heads: int | None = setting(
        "The ViT has this many attention heads; null takes one for every 64 of `model.width`.", None, at_least=1
    )
    mlp_width: int | None = setting(
        "The MLP of each block has this many hidden units; null takes four times `model.width`.", None, at_least=1
    )
    swiglu: bool = setting("Gate the MLP's hidden units with SwiGLU in place of GELU, as ViT-g/14 does.", False)
    qkv_bias: str = setting(
        "Queries, keys and values all have a bias, or none has. With `query_value` the keys have none, as in DINOv3.",
        "all",
        choices=("all", "query_value", "none"),
    )
    norm_eps: float = setting("The ViT's layer norms add this to the variance.", 1e-6, above=0)
    pooling: str = setting(
        "The ViT's feature is its class token, or the mean of its patch tokens.", "class", choices=("class", "mean")
    )
    position_grid: int | None = setting(
        "The position embedding is kept for this many patches a side, and resized for each image; "
        "null takes the patches of `data.size`.",
        None,
        at_least=1,
    )
    position_antialias: bool = setting("Resize the position embedding with antialiasing, as timm does.", True)
    rope_base: float | None = setting(
        "Rotary positions with this base replace the position embedding, as in DINOv3, which has 100; "
        "null keeps the embedding.",
        None,
        above=1,
    )
    rope_rescale: float | None = setting(
        "In training, each view's rotary coordinates are scaled by a random factor between this and its inverse, "
        "as in DINOv3, which has 2; null leaves them alone.",
        None,
        at_least=1,
    )
    init: str = setting(
        "The ViT's random weights are drawn as by this method's authors. `dinov2` and `dino` have small normal "
        "weights, and `mae` and `moco_v3` Xavier's; `dino` and `mae` have a class token that is not nearly zero.",
        "dinov2",
        choices=("dinov2", "dino", "mae", "moco_v3"),
    )
    drop_path_uniform: bool = setting("Every block drops its branches with the chance `model.drop_path`.", False)
    position_offset: float = setting(
        "In training, the position embedding is resized as if a view had this many more patches a side, "
        "as in DINO and DINOv2, which have 0.1.",
        0.0,
        at_least=0,
        below=1,
    )

    @property
    def token_width(self) -> int:
        return self.width or VIT_WIDTHS[self.name]

    @property
    def head_count(self) -> int:
        return self.heads or self.token_width // HEAD_WIDTH

    def check(self) -> None:
        width = self.token_width
        if self.heads is None and width % HEAD_WIDTH:
            raise UserError(
                f"model.width={width} is not a multiple of {HEAD_WIDTH}, the width of one head.\n"
                "Choose another width, or give model.heads."
            )
        if width % self.head_count:
            raise UserError(f"model.width={width} is not a multiple of model.heads={self.heads}.")
        if self.rope_base is not None and width % (4 * self.head_count):
            raise UserError(f"Rotary positions need model.width={width} to be a multiple of 4 for each head.")
        if self.rope_base is None and self.rope_rescale is not None:
            raise UserError("model.rope_rescale scales rotary positions.\nAdd model.rope_base=100, or leave it out.")
        if self.sincos and self.rope_base is None and width % 4:
            raise UserError(f"model.sincos=true needs model.width={width} to be a multiple of 4.")


@dataclass
class LibraryConfig(ModelConfig):
    arch: str = setting(
        "This names the model in torchvision or timm, such as convnext_tiny. A tag for its weights may follow a dot."
    )
    drop_path: float | None = setting(
        "The library's model uses this rate of stochastic depth; null keeps the library's default.",
        None,
        at_least=0,
        below=1,
    )
    stem: str = setting(
        "`small` replaces the stem of a library's ResNet with a 3x3 convolution without stride or pooling, "
        "for small images. `small_padded` is solo-learn's, with a padding of 2.",
        "standard",
        choices=("small", "small_padded", "standard"),
    )
    options: dict[str, Any] | None = setting(
        "The library's constructor gets these further arguments, each given as `model.options.NAME=VALUE`.", None
    )
