import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession('/tmp/release_4/exports/backbone.onnx', providers=["CPUExecutionProvider"])


def preprocess(image):
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # 16 bits, or floats from 0 to 1
        image = Image.fromarray(np.rint(np.asarray(image) * (255 if image.mode == "F" else 1 / 257)).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    side = round(min(image.size) * 1.0)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    pixels = np.asarray(image)[top : top + side, left : left + side]
    # An antialiased bilinear filter, rounded to 15 bits as torch's is.
    distances = np.arange(side) + 0.5 - (np.arange(16)[:, None] + 0.5) * (side / 16)
    weights = (1 - np.abs(distances) / max(side / 16, 1)).clip(0)
    weights /= weights.sum(axis=1, keepdims=True)
    unit = 2 ** min(22, int(np.log2(32767.5 / weights.max())))
    weights = np.floor(weights * unit + 0.5) / unit
    pixels = np.floor(pixels.transpose(2, 0, 1) @ weights.T + 0.5).clip(0, 255)
    pixels = np.floor(weights @ pixels + 0.5).clip(0, 255)
    mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((pixels / 255 - mean) / std).astype(np.float32, order="C")


# features = session.run(["features"], {"images": preprocess(Image.open("cat.jpg"))[None]})[0]
