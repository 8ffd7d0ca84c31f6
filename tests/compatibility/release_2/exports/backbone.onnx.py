import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession('/tmp/release_2/exports/backbone.onnx', providers=["CPUExecutionProvider"])


def preprocess(image):
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # 16 bits, or floats from 0 to 1
        image = Image.fromarray(np.rint(np.asarray(image) * (255 if image.mode == "F" else 1 / 257)).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    side = round(min(image.size) * 1.0)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    image = image.crop((left, top, left + side, top + side)).resize((16, 16), Image.Resampling.BILINEAR)
    pixels = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    pixels = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    return pixels


# features = session.run(["features"], {"images": preprocess(Image.open("cat.jpg"))[None]})[0]
