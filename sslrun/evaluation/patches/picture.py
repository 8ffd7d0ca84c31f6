"""Draws a few validation images beside their true and their predicted masks."""

import colorsys

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from sslrun.data.masks.classes import MaskClasses
from sslrun.data.masks.pairs import MaskedImages
from sslrun.data.masks.values import colour_of, is_colour
from sslrun.evaluation.patches.encoder import EncodedImage
from sslrun.runtime import comm

_TITLES = ("image", "truth", "prediction")
_MOST_IMAGES = 8
_SIDE = 320
_GAP = 4
_LINE = 16
_LEGEND_COLUMNS = 6
_GOLDEN_RATIO = 0.618034


class SegmentationPicture:
    """Is shown the images as they are segmented, on any rank, and keeps those that it has chosen."""

    def __init__(self, images: MaskedImages) -> None:
        self._classes = images.classes
        self._colours = _class_colours(images.classes)
        places = np.unique(np.linspace(0, len(images.pairs) - 1, _MOST_IMAGES).astype(int)).tolist()
        self._sizes = {}
        for place in places:
            pair = images.pairs[place]
            scale = _SIDE / max(pair.height, pair.width)
            self._sizes[place] = (max(1, round(pair.width * scale)), max(1, round(pair.height * scale)))
        self._tiles = torch.zeros(len(places), len(_TITLES), _SIDE, _SIDE, 3, dtype=torch.uint8)
        self._shown = torch.zeros(len(places), len(self._colours), dtype=torch.int64)
        """This says which classes each row has. A row without any is an image that could not be decoded."""

    def add(self, image: EncodedImage, prediction: Tensor) -> None:
        if image.place not in self._sizes:
            return
        row = list(self._sizes).index(image.place)
        width, height = self._sizes[image.place]
        tiles = [np.array(Image.fromarray(image.pixels).resize((width, height), Image.Resampling.BILINEAR))]
        for mask in (image.mask, prediction):
            whole = Image.fromarray(mask.int().cpu().numpy())
            numbers = np.asarray(whole.resize((width, height), Image.Resampling.NEAREST))
            self._shown[row, np.unique(numbers).tolist()] = 1
            tiles.append(self._colours[numbers])
        self._tiles[row, :, :height, :width] = torch.from_numpy(np.stack(tiles))

    def finished(self) -> Image.Image:
        """Return the picture, with a row for each image and a legend. All ranks call this together."""
        tiles = comm.sum_(self._tiles).numpy()
        shown = comm.sum_(self._shown).numpy()
        rows = [(tiles[row], size) for row, size in enumerate(self._sizes.values()) if shown[row].any()]
        legend = self._legend(np.flatnonzero(shown.any(axis=0)).tolist())
        total_height = _LINE + sum(height + _GAP for _, (_, height) in rows) + legend.height
        picture = Image.new("RGB", (legend.width, total_height), "white")
        for column, title in enumerate(_TITLES):
            ImageDraw.Draw(picture).text((column * (_SIDE + _GAP), 2), title, "black")
        top = _LINE
        for row_tiles, (width, height) in rows:
            for column, tile in enumerate(row_tiles):
                picture.paste(Image.fromarray(tile[:height, :width]), (column * (_SIDE + _GAP), top))
            top += height + _GAP
        picture.paste(legend, (0, top))
        return ImageOps.expand(picture, _GAP, "white")

    def _legend(self, numbers: list[int]) -> Image.Image:
        width = len(_TITLES) * (_SIDE + _GAP) - _GAP
        legend = Image.new("RGB", (width, _LINE * -(-len(numbers) // _LEGEND_COLUMNS)), "white")
        draw = ImageDraw.Draw(legend)
        names = [*self._classes.names, "ignored"]
        for place, number in enumerate(numbers):
            line, column = divmod(place, _LEGEND_COLUMNS)
            left = column * width // _LEGEND_COLUMNS
            top = line * _LINE
            draw.rectangle((left, top + 2, left + 11, top + 13), tuple(self._colours[number].tolist()), "grey")
            # Pillow's own font has few other letters.
            draw.text((left + _LINE, top + 2), names[number][:24].encode("ascii", "replace").decode(), "black")
        return legend


def _class_colours(classes: MaskClasses) -> np.ndarray:
    """Return uint8 [classes + 1, 3], with the colour of ignored pixels last. Colour masks keep their own."""
    if any(map(is_colour, classes.values)):
        colours = [colour_of(value) for value in classes.values]
        ignored = colour_of(classes.ignored[0] if classes.ignored else 0)
        return np.array([*colours, ignored], np.uint8)
    # Steps of the golden ratio keep any number of hues apart.
    shades = [
        colorsys.hsv_to_rgb(n * _GOLDEN_RATIO % 1, 0.8 - 0.3 * (n // 3 % 2), 1 - 0.2 * (n % 3))
        for n in range(len(classes))
    ]
    return (255 * np.array([*shades, (0, 0, 0)])).astype(np.uint8)
