import numpy as np
import torch
from PIL import Image, ImageOps
from collections import OrderedDict
from safetensors.torch import load_file

nn = torch.nn
layers = nn.Sequential()
for inputs, outputs, stride in [(3, 4, 2), (4, 8, 2), (8, 16, 1), (16, 32, 2)]:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    layers.append(nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU())))
model = nn.Sequential(OrderedDict(layers=layers, pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten()))
model.load_state_dict(load_file('/tmp/release_4/exports/backbone.safetensors'))
model.eval()


def preprocess(image):
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # 16 bits, or floats from 0 to 1
        image = Image.fromarray(np.rint(np.asarray(image) * (255 if image.mode == "F" else 1 / 257)).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    side = round(min(image.size) * 1.0)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    pixels = np.asarray(image)[top : top + side, left : left + side]
    pixels = torch.tensor(pixels).permute(2, 0, 1)[None]
    pixels = torch.nn.functional.interpolate(pixels, (16, 16), mode="bilinear", antialias=True)[0]
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((pixels / 255 - mean) / std).contiguous()


# features = model(preprocess(Image.open("cat.jpg"))[None])
