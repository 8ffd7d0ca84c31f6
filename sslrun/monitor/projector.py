"""A fixed sample of images as the network sees it, and its two displays: neighbours and the projector."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from google.protobuf import text_format  # type: ignore[import-untyped]
from PIL import Image
from tensorboard.plugins.projector import ProjectorConfig
from torch import Tensor

from sslrun.runtime.atomic_files import write_atomically

_QUERIES = 8
_NEIGHBOURS = 10


@dataclass(frozen=True)
class Sample:
    indices: np.ndarray
    """These are the places of the images in their source."""
    features: Tensor
    thumbnails: Tensor
    """They are uint8, of the shape [images, 3, side, side]."""
    names: list[str]
    classes: list[str]
    """This has each image's class, or an empty text where it has none."""


def tiled(rows: Tensor) -> Tensor:
    """Join tiles [rows, columns, 3, height, width] into one picture [3, rows * height, columns * width]."""
    return rows.permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)


def neighbour_grid(sample: Sample) -> Tensor:
    """Return a picture whose rows each show an image, a gap, and its nearest neighbours by cosine similarity."""
    count = len(sample.features)
    queries = torch.linspace(0, count - 1, min(_QUERIES, count)).long()
    units = F.normalize(sample.features, dim=1)
    similarities = (units[queries] @ units.T).nan_to_num(-1)
    similarities.scatter_(1, queries[:, None], torch.inf)  # The image itself comes first, even among equals.
    nearest = similarities.topk(min(_NEIGHBOURS + 1, count)).indices
    tiles = F.pad(sample.thumbnails[nearest], (1,) * 4, value=255)
    images_and_gap = F.pad(tiled(tiles[:, :1]), (0, 6), value=255)
    return torch.cat([images_and_gap, tiled(tiles[:, 1:])], dim=2)


def write_projector(logdir: Path, sample: Sample, step: int) -> None:
    """Write the sample for TensorBoard's projector, which keeps the untrained network's and the newest.

    torch's `add_embedding` keeps every one, forgets them on resume, and breaks on a tab in a name.
    """
    folder = logdir / "projector" / "newest"
    title = f"step {step}"
    if step == 0:
        folder = logdir / "projector" / "untrained"
        title = "untrained"
    _write_sample(folder, sample)

    path = logdir / "projector_config.pbtxt"
    config = ProjectorConfig()
    entry = config.embeddings.add(tensor_name=title)
    place = folder.relative_to(logdir).as_posix()
    entry.tensor_path = f"{place}/features.tsv"
    entry.metadata_path = f"{place}/labels.tsv"
    entry.sprite.image_path = f"{place}/sprite.png"
    entry.sprite.single_image_dim.extend(sample.thumbnails.shape[2:])
    if step:
        earlier = _read_config(path).embeddings
        config.embeddings.extend(other for other in earlier if other.tensor_name == "untrained")
    write_atomically(path, text_format.MessageToString(config))


def _read_config(path: Path) -> ProjectorConfig:
    """Return the projector's config, which is empty if the file is missing or damaged."""
    try:
        return text_format.Parse(path.read_text(), ProjectorConfig())
    except (FileNotFoundError, ValueError, text_format.ParseError):
        return ProjectorConfig()


def _write_sample(folder: Path, sample: Sample) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    vectors = io.StringIO()
    np.savetxt(vectors, sample.features.nan_to_num().numpy(), "%.5g", "\t")
    write_atomically(folder / "features.tsv", vectors.getvalue())

    sprite = io.BytesIO()
    _sprite(sample.thumbnails).save(sprite, "PNG", compress_level=1)
    write_atomically(folder / "sprite.png", sprite.getvalue())

    lines = ["class\timage\n"]
    for class_name, image_name in zip(sample.classes, sample.names, strict=True):
        lines.append(f"{printable(class_name or 'none')}\t{printable(image_name)}\n")
    write_atomically(folder / "labels.tsv", "".join(lines))


def printable(text: str) -> str:
    """Return the text with escapes in place of tabs, line breaks and a file name's stray bytes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _sprite(thumbnails: Tensor) -> Image.Image:
    """Return the thumbnails as one square picture, filled row by row."""
    across = int(np.ceil(np.sqrt(len(thumbnails))))
    padded = F.pad(thumbnails, (0,) * 7 + (across**2 - len(thumbnails),))
    return Image.fromarray(tiled(padded.unflatten(0, (across, across))).permute(1, 2, 0).numpy())
