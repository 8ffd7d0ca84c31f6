"""Where other programs keep the backbone in their files."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from sslrun.weights.tensor_names import Tensors, with_our_names

MOCO_V3 = "MoCo v3's base encoder"
SOLO_LEARN = "solo-learn's backbone"

_MODEL = r"model(?!\.layer\.|\.stages\.\d\.\w*layers)"  # In transformers' DINOv3, it holds only the blocks.
_CONTAINER = rf"(?:(?:state_dict|model_state_dict|{_MODEL}|module|_orig_mod)\.)*"
_WRAPPERS = r"(?:(?:module|_orig_mod|base_model|trunk|_feature_blocks|backbone|network)\.)*"

_PLACES = {
    # The network that its authors evaluate comes first.
    "VISSL's teacher": r"(?:classy_state_dict\.)?loss\.(?:momentum_)?teacher\.(?:module\.)?trunk\.",
    "VISSL's trunk": r"classy_state_dict\.base_model\.model\.trunk\.",
    "a VISSL trunk": _CONTAINER + r"(?:base_model\.|trunk\.)*_feature_blocks\.",
    "DINO's teacher": _CONTAINER + r"teacher\.(?:module\.)?backbone\.",
    "DINO's student": _CONTAINER + r"student\.(?:module\.)?backbone\.",
    "lightly's teacher": _CONTAINER + r"teacher_backbone\.",
    "lightly's student": _CONTAINER + r"student_backbone\.",
    "MoCo's query encoder": _CONTAINER + r"encoder_q\.",
    MOCO_V3: _CONTAINER + r"base_encoder\.",
    "the backbone": _CONTAINER + r"(?:backbone|trunk)\.",
    # In the ViTs and ResNets of transformers and torchvision, `encoder` holds only the blocks.
    "the encoder": _CONTAINER + r"encoder\.(?!layers?\.|stages\.|pos_embedding|ln\.)",
    "the state_dict": rf"(?:state_dict|model_state_dict|{_MODEL})\." + _CONTAINER,
    "the tensors": "",
}

HEADS = (
    "fc",
    "head",
    "head_dist",  # LeViT
    "heads",
    "classifier",
    "projection_head",  # SwAV
    "prototypes",
    "mask_token",  # MAE, DINOv2
    "decoder_embed",
    "decoder_pos_embed",
    "decoder_blocks",
    "decoder_norm",
    "decoder_pred",
    "masked_embed",  # iBOT
    "patch_masking",
    "decoder",  # transformers
    "pooler",
    "local_cls_norm",  # DINOv3
    "rope_embed",
)
"""What a file may hold besides the backbone."""


class Found(NamedTuple):
    place: str
    tensors: Tensors
    """They have our names."""
    as_saved: Tensors
    """They have lost only the place's prefix, as another library's converter expects them."""


def places(tensors: Tensors, wanted: Collection[str] = ()) -> Iterator[Found]:
    """Yield each part of a file that may be a backbone. The last is the whole file."""
    prefixes = _PLACES
    if wanted and tensors.keys() >= set(wanted):
        # A user's backbone may have a submodule called `backbone` or `model`.
        prefixes = {"the tensors": ""}
    for place, prefix in prefixes.items():
        inside = {}
        for name, tensor in tensors.items():
            match = re.match(prefix, name)
            if match:
                inner = name[match.end() :]
                inside[inner if inner in wanted else re.sub("^" + _WRAPPERS, "", inner)] = tensor
        if inside and place == "the backbone" and _is_from_solo_learn(tensors):
            place = SOLO_LEARN
        if inside:
            yield Found(place, with_our_names(inside, wanted), inside)


def _is_from_solo_learn(tensors: Tensors) -> bool:
    """Its methods have an online `classifier` and a `projector`, which lightly calls `projection_head`."""
    names = ("state_dict.classifier.weight", "state_dict.backbone.conv1.weight")
    return all(name in tensors for name in names) and any(name.startswith("state_dict.projector.") for name in tensors)


def find_backbone(tensors: Tensors, wanted: Collection[str]) -> Found:
    """Return the first place with any of the `wanted` names, or else the first that exists."""
    for found in places(tensors, wanted):
        if found.tensors.keys() & wanted:
            return found
    return next(places(tensors, wanted))


def stem_of(tensors: Tensors) -> str | None:
    """Return the `model.stem` of a ResNet's tensors, or None for other tensors."""
    return {3: "small", 7: "standard"}.get(_kernel(tensors, r"((?<!\d\.)conv1|embedder\.convolution|backbone\.0)"))


def patch_size_of(tensors: Tensors) -> int | None:
    return _kernel(tensors, r"(patch_embed\.proj|patch_embeddings(\.projection)?)") or None


def _kernel(tensors: Tensors, layer: str) -> int:
    """Return the side of the convolution's kernel, or 0 if there is none."""
    kernels = (tensor for name, tensor in tensors.items() if re.search(rf"\b{layer}\.weight$", name))
    return next((kernel.shape[-1] for kernel in kernels if kernel.ndim == 4), 0)
