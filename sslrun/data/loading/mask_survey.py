"""Pairs the images with their masks, and reads every mask once, so that a bad one is found before any work."""

import contextlib
import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sslrun.data.config import DataConfig
from sslrun.data.loading.map_images import map_images
from sslrun.data.masks.class_list import read_class_list
from sslrun.data.masks.classes import MOST_CLASSES, MaskClasses, classes_of_list, classes_of_values
from sslrun.data.masks.folder import MaskFolder
from sslrun.data.masks.pairs import MaskedImages, MaskedSplits, Pair
from sslrun.data.masks.values import Colour, is_colour, read_mask, spelled
from sslrun.data.source import Source, UnreadableImage
from sslrun.data.splits import Splits
from sslrun.data.subset import sample_of
from sslrun.errors import UserError
from sslrun.runtime import comm
from sslrun.seeding import Stream

_MOST_COLOURS = 256
_MOST_THIN_VALUES = 32
_WHITE = 255


def open_masks(
    splits: Splits, data: DataConfig, ignore_index: int | None, most_train: int, most_val: int | None, seed: int
) -> MaskedSplits:
    """Return at most so many images of each split with their masks, or raise a UserError that names a bad mask.

    The seed chooses the images. All ranks call this together.
    """
    _require_keys(splits, data)
    assert splits.val is not None

    def survey() -> dict[str, Any]:
        return _Survey(data, ignore_index, seed).of(splits, most_train, most_val)

    found = comm.json_from_first_rank(survey)
    classes = MaskClasses(**found["classes"])
    train = MaskedImages(splits.train, [Pair(*pair) for pair in found["train"]], classes)
    val = MaskedImages(splits.val, [Pair(*pair) for pair in found["val"]], classes)
    return MaskedSplits(train, val, found["skipped"], found["warnings"])


def _require_keys(splits: Splits, data: DataConfig) -> None:
    given = {"data.masks": data.masks, "data.val_path": splits.val is not None, "data.val_masks": data.val_masks}
    missing = [f"{key}=FOLDER" for key, value in given.items() if not value]
    if missing:
        raise UserError(
            "A segmentation is learnt from the masks of the training images, and scored on those of the validation "
            f"images.\nAdd {' '.join(missing)}."
        )


class _Contents(NamedTuple):
    shape: tuple[int, int]
    values: list[int]
    colours: dict[int, Colour]
    """A palette mask shows its values in these colours."""


def _inspect(masks: dict[int, str], source: Source, index: int) -> _Contents | UserError:
    """Return what an image's mask holds. It runs in a worker, from where a raised error would come as a traceback."""
    path = masks[index]
    height, width = source.open(index).shape
    try:
        mask = read_mask(path)
    except UnreadableImage as error:
        return UserError(f"The mask {path!r} is unreadable: {error}.\nRepair it.")
    if mask.values.shape != (height, width):
        return UserError(
            f"The mask {path!r} has {mask.values.shape[1]} x {mask.values.shape[0]} pixels, and its image "
            f"{source.name(index)!r} has {width} x {height}.\n"
            "Give it the size of the upright image. To resize a mask, take the nearest neighbour."
        )
    values = _distinct(mask.values)
    most = _MOST_COLOURS if is_colour(values[-1]) else MOST_CLASSES
    if len(values) > most or _has_smoothed_edges(mask.values, len(values)):
        return _too_many(f"The mask {path!r} has", len(values))
    palette = np.array(mask.palette or [], int).reshape(-1, 3)
    colours = {value: tuple(palette[value].tolist()) for value in values if 0 <= value < len(palette)}
    return _Contents((height, width), values, colours)


def _distinct(values: np.ndarray) -> list[int]:
    """Return the distinct values, rising. Only the few pixels that differ from the one before have to be sorted."""
    flat = values.ravel()
    return np.union1d(flat[:1], flat[1:][flat[1:] != flat[:-1]]).tolist()


def _has_smoothed_edges(values: np.ndarray, count: int) -> bool:
    """Return whether many of a mask's `count` values fill no square of 2 x 2 pixels, as a class would."""
    if count <= _MOST_THIN_VALUES:
        return False
    corner = values[:-1, :-1]
    is_filled = (corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])
    return count - len(_distinct(corner[is_filled])) > _MOST_THIN_VALUES


def _too_many(subject: str, count: int) -> UserError:
    return UserError(
        f"{subject} {count:,} different values, which is too many for classes.\n"
        "Masks need one value for each class, without smoothed edges or lossy compression."
    )


@dataclass
class _Survey:
    data: DataConfig
    ignore_index: int | None
    seed: int
    skipped: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    _first_shown_as: dict[Colour, tuple[int, str]] = field(default_factory=dict)
    """For each colour of a palette, this has the value and the mask in which it was first seen."""
    _palette_doubt: str | None = None

    def of(self, splits: Splits, most_train: int, most_val: int | None) -> dict[str, Any]:
        """Return the fields of `MaskedSplits` as plain values."""
        assert splits.val is not None and self.data.masks and self.data.val_masks
        listed = None
        if self.data.mask_classes:
            listed = read_class_list(self.data.mask_classes)
        train_folder = MaskFolder(self.data.masks, "data.masks")
        val_folder = MaskFolder(self.data.val_masks, "data.val_masks")
        train_masks = self._chosen(train_folder, splits.train, most_train)
        val_masks = self._chosen(val_folder, splits.val, most_val)
        train, train_values = self._read(train_masks, splits.train, train_folder.key)
        val, val_values = self._read(val_masks, splits.val, val_folder.key)
        if listed is None:
            unread = sorted(set(train_folder.all_masks()) - set(train_masks.values()))
            classes = self._found_classes(train_values, val_values, unread)
        else:
            in_colour = any(map(is_colour, train_values))
            classes = classes_of_list(listed, in_colour, self.ignore_index)
            self._note_ignored_class(classes_of_list(listed, in_colour, None))
            _require_listed(val_values | train_values, classes)
        self._require_something_to_score(classes, train_values, val_values)
        self._note_doubts(classes, train_values, val_values)
        found = {"train": train, "val": val, "classes": dataclasses.asdict(classes)}
        return found | {"skipped": self.skipped, "warnings": self.warnings}

    def _chosen(self, folder: MaskFolder, source: Source, most: int | None) -> dict[int, str]:
        masks = folder.masks_of(source, self.data.require_masks)
        if len(masks) < len(source):
            self.warnings.append(f"{folder.key} has masks for {len(masks):,} of the {len(source):,} images.")
        indices = np.array(list(masks))
        chosen = indices[sample_of(len(indices), most or len(indices), self.seed, Stream.BANK)]
        return {index: masks[index] for index in chosen.tolist()}

    def _read(self, masks: dict[int, str], source: Source, key: str) -> tuple[list[Pair], dict[int, str]]:
        """Return the pairs whose image can be opened, and for each value the first mask that has it."""
        pairs = []
        first_with: dict[int, str] = {}
        inspect = functools.partial(_inspect, masks)
        for index, contents in map_images(inspect, source, np.array(list(masks)), self.data.workers, key):
            if isinstance(contents, UserError):
                raise contents
            if isinstance(contents, UnreadableImage):
                self.skipped[source.name(index)] = str(contents)
                continue
            pairs.append(Pair(index, masks[index], *contents.shape))
            for value in contents.values:
                first_with.setdefault(value, masks[index])
            if len(first_with) > MOST_CLASSES + 1:
                raise _too_many(f"Up to {masks[index]!r}, the masks of {key} have", len(first_with))
            self._compare_palette(contents.colours, masks[index])
        if not pairs:
            name = source.name(next(iter(masks)))
            raise UserError(f"No image with a mask in {key} is readable, such as {name!r}: {self.skipped[name]}.")
        return pairs, first_with

    def _compare_palette(self, colours: dict[int, Colour], mask: str) -> None:
        """Notice masks that each have a palette of their own, as a PNG optimiser leaves those that were in colour."""
        if len(set(colours.values())) < len(colours):
            return  # This palette does not tell the classes apart.
        for value, colour in colours.items():
            first_value, first_mask = self._first_shown_as.setdefault(colour, (value, mask))
            if first_value != value and self._palette_doubt is None:
                self._palette_doubt = (
                    f"The colour {colour} is index {first_value} in {first_mask!r}, and {value} in {mask!r}. A "
                    "palette mask is read by its indices. If its colours are the classes, save all masks as RGB."
                )

    def _found_classes(self, train: dict[int, str], val: dict[int, str], unread: list[str]) -> MaskClasses:
        """Return a class for each value. One that only validation has must be in the `unread` training masks."""
        unknown = val.keys() - train.keys() - {self.ignore_index}
        for path in unread:
            if not unknown:
                break
            with contextlib.suppress(UnreadableImage):  # No score depends on this mask.
                unknown -= set(_distinct(read_mask(path).values))
        if unknown:
            value = min(unknown)
            raise UserError(
                f"The mask {val[value]!r} has the unknown value {spelled(value)}, which no mask of data.masks has.\n"
                "Correct it. If it marks pixels that do not count, set eval.ignore_index; if it is a class, list all "
                "classes in data.mask_classes=FILE."
            )
        return classes_of_values(train.keys() | val.keys(), self.ignore_index)

    def _require_something_to_score(self, classes: MaskClasses, train: dict[int, str], val: dict[int, str]) -> None:
        learnt = [spelled(value) for value in classes.values if value in train]
        cure = "A segmentation needs two classes or more."
        if self.ignore_index in train:
            cure += f" If {self.ignore_index} is one, as in a black and white mask, set eval.ignore_index=null."
        if len(learnt) < 2:
            found = f"only the value {learnt[0]}" if learnt else "no pixel that counts"
            raise UserError(f"The masks of data.masks have {found}.\n{cure}")
        if not val.keys() & set(classes.values):
            raise UserError("Every pixel of data.val_masks is ignored.\nCheck these masks and eval.ignore_index.")

    def _note_ignored_class(self, listed: MaskClasses) -> None:
        for value, name in zip(listed.values, listed.names, strict=True):
            if value == self.ignore_index:
                self.warnings.append(
                    f"{name!r} of data.mask_classes has the value {value}, so it does not count. If it should, set "
                    "eval.ignore_index=null."
                )

    def _note_doubts(self, classes: MaskClasses, train: dict[int, str], val: dict[int, str]) -> None:
        unlearnt = [
            name
            for value, name in zip(classes.values, classes.names, strict=True)
            if value in val.keys() - train.keys()
        ]
        if unlearnt:
            self.warnings.append(
                f"None of the training masks that are used has these classes, so they score 0: {', '.join(unlearnt)}."
            )
        if self.ignore_index == _WHITE and _WHITE in train | val and any(map(is_colour, classes.values)):
            self.warnings.append("White in the colour masks is ignored. If it is a class, set eval.ignore_index=null.")
        if self._palette_doubt:
            self.warnings.append(self._palette_doubt)


def _require_listed(first_with: dict[int, str], classes: MaskClasses) -> None:
    unknown = first_with.keys() - {*classes.values, *classes.ignored}
    if unknown:
        value = min(unknown)
        raise UserError(
            f"The mask {first_with[value]!r} has the unknown value {spelled(value)}, which data.mask_classes does not "
            "list.\nCorrect it, or add a line for it. Under the name `ignore`, its pixels do not count."
        )
