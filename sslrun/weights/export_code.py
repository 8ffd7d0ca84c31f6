"""The Python that loads an export without sslrun. `export` runs these very lines to verify the file."""

from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from sslrun.errors import UserError
from sslrun.models.backbone import Backbone
from sslrun.models.config import RGB, LibraryConfig, ModelConfig
from sslrun.models.convnet import ConvNet
from sslrun.models.libraries import LibraryBackbone, TorchvisionBackbone, torchvision_name
from sslrun.models.resnet import ResNet, first_convolution
from sslrun.models.vit import VisionTransformer
from sslrun.weights.band_code import preprocess_function
from sslrun.weights.export_vit import timm_channels, vit_in_timm
from sslrun.weights.in_transformers.choose import in_transformers
from sslrun.weights.in_transformers.model import TransformersModel
from sslrun.weights.network import Network
from sslrun.weights.preprocessing import Preprocessing

# Both give sslrun's very pixels. Pillow's resizing would round some of them the other way.
_WITH_TORCH = """\
    pixels = torch.tensor(pixels).permute(2, 0, 1)[None]
    pixels = torch.nn.functional.interpolate(pixels, ({size}, {size}), mode="bilinear", antialias=True)[0]
    mean, std = torch.tensor([{mean}, {std}])[..., None, None]
    return ((pixels / 255 - mean) / std).contiguous()"""
_WITH_NUMPY = """\
    # An antialiased bilinear filter, rounded to 15 bits as torch's is.
    distances = np.arange(side) + 0.5 - (np.arange({size})[:, None] + 0.5) * (side / {size})
    weights = (1 - np.abs(distances) / max(side / {size}, 1)).clip(0)
    weights /= weights.sum(axis=1, keepdims=True)
    unit = 2 ** min(22, int(np.log2(32767.5 / weights.max())))
    weights = np.floor(weights * unit + 0.5) / unit
    pixels = np.floor(pixels.transpose(2, 0, 1) @ weights.T + 0.5).clip(0, 255)
    pixels = np.floor(weights @ pixels + 0.5).clip(0, 255)
    mean, std = np.array([{mean}, {std}])[..., None, None]
    return ((pixels / 255 - mean) / std).astype(np.float32, order="C")"""


class Equivalent(NamedTuple):
    """Describes the same network in another library."""

    imports: list[str]
    lines: list[str]
    """They build `model`."""
    tensors: dict[str, Tensor]
    model: ModelConfig
    """These keys build a backbone of sslrun that takes the tensors back."""


def formats_of(network: Network) -> list[str]:
    """Return the formats that the network can be exported in, with the default first."""
    own: dict[type, list[str]] = {
        ConvNet: ["torchvision"],
        ResNet: ["torchvision", "timm"],
        VisionTransformer: ["timm"],
    }
    formats = own.get(type(network.backbone), [])
    if isinstance(network.model, LibraryConfig) and isinstance(network.backbone, LibraryBackbone):
        formats = [network.model.name]
    if in_transformers(network) is not None:
        formats = [*formats, "transformers"]
    return [*formats, "onnx"]


def equivalent_in(library: str, network: Network) -> Equivalent:
    backbone = network.backbone
    tensors = dict(backbone.plain().state_dict())
    if isinstance(backbone, ConvNet):
        return Equivalent(["from collections import OrderedDict"], _convnet(backbone), tensors, network.model)
    if isinstance(backbone, VisionTransformer):
        return _vit(network)
    name = getattr(network.model, "arch", network.model.name)
    arguments = getattr(backbone, "arguments", {})
    if library == "timm":
        arguments = {"num_classes": 0} | timm_channels(backbone.in_channels) | arguments
        lines = [f"model = timm.create_model({_call(name, arguments)})"]
    else:
        lines = [
            f"model = torchvision.models.get_model({_call(torchvision_name(name), arguments)})",
            _without_classifier(backbone),
        ]
    if backbone.small_stem:
        padding = cast(nn.Conv2d, backbone.plain().conv1).padding[0]
        lines += [
            f"model.conv1 = torch.nn.Conv2d({backbone.in_channels}, 64, 3, padding={padding}, bias=False)",
            "model.maxpool = torch.nn.Identity()",
        ]
    elif library == "torchvision" and backbone.in_channels != RGB:
        lines.append(_with_other_channels(backbone))
    return Equivalent([f"import {library}"], lines, tensors, network.model)


def _with_other_channels(backbone: Backbone) -> str:
    """Return the line that gives torchvision's model the backbone's first layer."""
    name, layer = first_convolution(backbone.plain())
    shape = f"{layer.in_channels}, {layer.out_channels}, {layer.kernel_size}, {layer.stride}, {layer.padding}"
    return f"model.set_submodule({name!r}, torch.nn.Conv2d({shape}, bias={layer.bias is not None}))"


def _without_classifier(backbone: Backbone) -> str:
    """Return the line that removes the classifier from torchvision's model."""
    if not isinstance(backbone, TorchvisionBackbone):
        return "model.fc = torch.nn.Identity()"
    if backbone.head_layers_kept:
        return f"model.{backbone.head} = model.{backbone.head}[:{backbone.head_layers_kept}]"
    return f"model.{backbone.head} = torch.nn.Identity()"


def _convnet(backbone: ConvNet) -> list[str]:
    convolutions: list[Any] = [layer.conv for layer in backbone.layers]
    return [
        "nn = torch.nn",
        "layers = nn.Sequential()",
        f"for inputs, outputs, stride in {[(c.in_channels, c.out_channels, c.stride[0]) for c in convolutions]}:",
        "    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)",
        "    layers.append(nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU())))",
        "model = nn.Sequential(OrderedDict(layers=layers, pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten()))",
    ]


def _vit(network: Network) -> Equivalent:
    vit = vit_in_timm(network)
    lines = [f"model = timm.create_model({_call(vit.arch, vit.arguments)})"]
    if vit.norm_eps is not None:
        lines += [
            "for layer in model.modules():",
            "    if isinstance(layer, torch.nn.LayerNorm):",
            f"        layer.eps = {vit.norm_eps}",
        ]
    return Equivalent(["import timm"], lines, vit.tensors, vit.config)


def _call(name: str, arguments: dict[str, Any]) -> str:
    for key in arguments:
        if not key.isidentifier():
            raise UserError(f"model.options has {key!r}, which is not the name of an argument.")
    return ", ".join([repr(name), *(f"{key}={value!r}" for key, value in arguments.items())])


def library_code(equivalent: Equivalent, path: Path, preprocessing: Preprocessing) -> str:
    imports = [*equivalent.imports, "import torch"]
    read = f"torch.load({str(path)!a}, weights_only=True)"
    if path.suffix.lower() == ".safetensors":
        imports.append("from safetensors.torch import load_file")
        read = f"load_file({str(path)!a})"
    lines = [*equivalent.lines, f"model.load_state_dict({read})", "model.eval()"]
    use = f"model({_example(preprocessing)})"
    return _program(imports, lines, preprocessing, _WITH_TORCH, use)


def transformers_code(model: TransformersModel, folder: Path, preprocessing: Preprocessing) -> str:
    imports = ["import torch", "from transformers import AutoModel"]
    lines = [f"folder = {str(folder)!a}", "model = AutoModel.from_pretrained(folder).eval()"]
    use = f"encode({_example(preprocessing)})"
    if preprocessing.pixel_format is None:
        imports[1] = "from transformers import AutoImageProcessor, AutoModel"
        lines.append("processor = AutoImageProcessor.from_pretrained(folder)")
        use += '\n# features = encode(processor(Image.open("cat.jpg"), return_tensors="pt").pixel_values)'
    lines += ["", "", "def encode(images):", f"    return model(pixel_values=images).{model.features}"]
    return _program(imports, lines, preprocessing, _WITH_TORCH, use)


def onnx_code(path: Path, preprocessing: Preprocessing) -> str:
    lines = [f'session = onnxruntime.InferenceSession({str(path)!a}, providers=["CPUExecutionProvider"])']
    use = f'session.run(["features"], {{"images": {_example(preprocessing)}}})[0]'
    return _program(["import onnxruntime"], lines, preprocessing, _WITH_NUMPY, use)


def _example(preprocessing: Preprocessing) -> str:
    """Return an expression for a batch of one image."""
    if preprocessing.pixel_format is None:
        return 'preprocess(Image.open("cat.jpg"))[None]'
    return 'preprocess(rasterio.open("tile.tif").read().transpose(1, 2, 0))[None]'


def _program(imports: list[str], lines: list[str], preprocessing: Preprocessing, resizing: str, use: str) -> str:
    imports = [*imports, "import numpy as np"]
    if preprocessing.pixel_format is None:
        imports.append("from PIL import Image, ImageOps")
        function = _rgb_function(preprocessing, resizing)
    else:
        function = preprocess_function(preprocessing, as_tensor="import torch" in imports)
    header = "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))
    body = "\n".join(lines)
    return f"""\
{header}

{body}


{function}


# features = {use}
"""


def _rgb_function(preprocessing: Preprocessing, resizing: str) -> str:
    return f"""\
def preprocess(image):
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # 16 bits, or floats from 0 to 1
        image = Image.fromarray(np.rint(np.asarray(image) * (255 if image.mode == "F" else 1 / 257)).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    side = round(min(image.size) * {preprocessing.crop_fraction})
    left, top = (image.width - side) // 2, (image.height - side) // 2
    pixels = np.asarray(image)[top : top + side, left : left + side]
{resizing.format(size=preprocessing.size, mean=preprocessing.mean, std=preprocessing.std)}"""
