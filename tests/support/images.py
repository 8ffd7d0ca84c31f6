import numpy as np
from PIL import Image


def texture(height, width, seed=0):
    """Smooth colours with some noise, uint8 [height, width, 3]."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
    smooth = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return (smooth + random.integers(-12, 13, smooth.shape)).clip(0, 255).astype(np.uint8)


def write_image(path, height=20, width=24, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(texture(height, width, seed)).save(path)


def write_classes(root, count, seed, classes=("ant", "bee", "cat")):
    """Each class leans toward one colour."""
    for index in range(count):
        label = index % len(classes)
        pixels = texture(18 + index % 5, 22, seed=1000 * seed + index) // 4 * 3
        pixels[..., label % 3] += 30
        (root / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / classes[label] / f"{index:03d}.png")
