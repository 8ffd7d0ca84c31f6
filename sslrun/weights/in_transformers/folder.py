"""Writes the folder that transformers' AutoModel and AutoImageProcessor load."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from sslrun.errors import RunError, UserError, brief
from sslrun.models.libraries import import_timm
from sslrun.weights.in_transformers.model import TransformersModel
from sslrun.weights.preprocessing import Preprocessing

CODE_FILE = "load_model.py"
PROCESSOR_FILE = "preprocessor_config.json"
MODEL_FILES = ("config.json", "model.safetensors", PROCESSOR_FILE)


def write_folder(model: TransformersModel, preprocessing: Preprocessing, folder: Path) -> None:
    try:
        import transformers
    except ImportError:
        raise UserError("format=transformers needs transformers.\nInstall it: pip install transformers") from None
    if model.class_name == "TimmWrapperModel":
        import_timm("transformers' wrapper around this model")
    if not hasattr(transformers, model.class_name):
        raise UserError(
            f"transformers {transformers.__version__} has no {model.class_name}.\n"
            "Upgrade it: pip install --upgrade transformers"
        )
    transformers.logging.disable_progress_bar()
    transformers.AutoConfig.for_model(**model.config, architectures=[model.class_name]).save_pretrained(folder)
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in model.tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if preprocessing.pixel_format is None:  # No processor of transformers scales bands as a pixel format does.
        (folder / PROCESSOR_FILE).write_text(json.dumps(_processor(preprocessing), indent=2) + "\n")


def _processor(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the config of Perceiver's processor, which suits any model.

    It alone cuts the centre first and then resizes, as sslrun does. The others would shift the pixels.
    """
    size = preprocessing.size
    # It cuts the share size / crop_size of the shorter side and rounds down, so that share must not fall short.
    crop_size = math.floor(1e6 * size / preprocessing.crop_fraction) / 1e6
    if crop_size.is_integer():
        crop_size = int(crop_size)
    return {
        "image_processor_type": "PerceiverImageProcessor",
        "do_convert_rgb": True,
        "do_center_crop": True,
        "crop_size": {"height": crop_size, "width": crop_size},
        "do_resize": True,
        "size": {"height": size, "width": size},
        "resample": int(Image.Resampling.BILINEAR),
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }


def verify_processor(processor: Callable, preprocessing: Preprocessing) -> None:
    """Raise a RunError unless the processor makes sslrun's pixels of an image."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (120, 171, 3), np.uint8))
    try:
        difference = processor(image, return_tensors="pt")["pixel_values"][0] - preprocessing(image)
    except Exception as error:  # Any failure of the library means the same here.
        raise RunError(f"The export's preprocessor does not run, so it was not written: {brief(error)}") from None
    levels = (255 * difference * torch.tensor(preprocessing.std)[:, None, None]).abs().max()
    # A processor that resizes with Pillow rounds some pixels the other way.
    if not levels < 1.5:
        raise RunError(f"The export's preprocessor is off by {levels:.0f} levels of 255, so it was not written.")
