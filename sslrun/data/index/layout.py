"""Finds classes in the folders of a set's images, and warns of folders and files that are likely something else.

It judges by names alone, which may mislead. So it warns, with the keys to type, and leaves the images as they are.
"""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from sslrun.data.index import paths
from sslrun.data.index.exclusion import pattern_for
from sslrun.data.index.index import Index, Names
from sslrun.data.index.labels import Labels
from sslrun.data.index.place import Place
from sslrun.data.source import NO_LABEL

_LEVELS = 10
"""Folders are judged down to this depth."""
_SHOWN = 4
_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif")
_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "rgb", "photos", "frames"}
_MASKS_WORDS = {
    *("masks", "labels", "annotations", "segmentations", "trimaps", "labelmaps", "pixelmaps", "stuffthingmaps"),
    *("gt", "gts", "gtfine", "gtcoarse", "groundtruth", "truth", "panoptic", "trainannot", "valannot", "testannot"),
    *("segmentationclass", "segmentationclassaug", "segmentationobject"),
}
"""A folder with one of these words in its name holds masks."""
_MASK_WORDS = {"mask", "label", "annotation", "annot", "ann", "seg", "segmentation", "target", "targets", "depth"}
"""These mean masks only alone or with words that say nothing, since a gas mask may be a class."""
_EMPTY_WORDS = {*paths.SPLIT_OF_WORD, "dir", "png", "binary", "semantic", "instance", "map", "maps"}
_MASK_FILE = re.compile(
    r"([._ -](?:masks?|labels?|seg|segmentation|gt|annotation|depth|label(?:train)?ids|instanceids|gtfine_color))"
    r"([._-]\d{1,2})?(\.[a-z]+)$",
    re.IGNORECASE,
)
_PART = re.compile(r"(?:part|shard|chunk|batch|split|fold|set|subset|vol|volume|images?|imgs?|data)[-_ ]?\d+", re.I)


def index_by_folders(names: Iterable[str], place: Place, is_folder: bool = False) -> Index:
    """Return the index of images with these relative paths, in which the top-level folders are the classes.

    Unless the place `is_folder`, it is an archive, and no path can name a part of it.
    """
    index = index_by_top_folder(names, place.min_classes)
    index.warnings = doubts_about_names(index.names, place, is_folder)
    index.warnings += settle_classes(index, index.names, place)
    return index


def index_by_top_folder(names: Iterable[str], min_classes: int) -> Index:
    """Return an index in which each image's class is its top-level folder, given at least `min_classes` of them."""
    labels = Labels()

    def labelled() -> Iterator[str]:
        for name in names:
            labels.add(name[: max(0, name.find("/"))])
            yield name

    return Index.of(Names.of(labelled()), labels.by_name(min_classes))


def settle_classes(index: Index, names: Iterable[str], place: Place) -> list[str]:
    """Drop the classes that top-level folders have given if they are unwanted or no classes, and return warnings."""
    if not place.reads_labels:
        _drop_classes(index)
    if len(index.classes) < 2:
        return []
    shown = _shown(index.classes)
    is_numbered = all(re.fullmatch(r"[0-9]{3,}", name) for name in index.classes)
    if is_numbered and all(map(_is_from_img2dataset, names)):
        _drop_classes(index)
        return [f"{place.key}: the folders {shown} are shards, as img2dataset writes them, and so are no classes."]
    if all(map(_PART.fullmatch, index.classes)) or (is_numbered and _count_in_steps(index.classes)):
        return [
            f"{place.key}: the folders {shown} look like shards of one set, and are taken for classes. "
            f"To read no labels, type: {place.keys(label_column='none')}"
        ]
    return []


def _drop_classes(index: Index) -> None:
    index.labels = np.full_like(index.labels, NO_LABEL)
    index.classes = []


def _is_from_img2dataset(name: str) -> bool:
    """Return whether the file is named by its folder's number and at least three more digits."""
    return re.fullmatch(r"([0-9]{5,})/\1[0-9]{3,}\.\w+", name) is not None


def _count_in_steps(numbers: list[str]) -> bool:
    """Return whether folders are named as 00000, 01000 and so on, after the first image in each."""
    return all(number.endswith("00") for number in numbers) and not numbers[0].strip("0")


def doubts_about_names(names: Iterable[str], place: Place, is_folder: bool) -> list[str]:
    """Return warnings of splits and masks among the images with these relative paths."""
    survey = _Survey(names)
    return [*_doubts_about_splits(survey, place, is_folder), *_doubts_about_masks(survey, place)]


def doubts_about_listed_names(names: Iterable[str], place: Place) -> list[str]:
    """Return a warning of masks in a list. A list may well draw its images from the folders of several splits."""
    return _doubts_about_masks(_Survey(names), place)


class _Survey:
    """Counts what the names show, in memory that does not grow with the number of images."""

    def __init__(self, names: Iterable[str]) -> None:
        self.images = 0
        self.splits: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        """This maps a folder and the other words of a name to the subfolders that are so named after a split."""
        self.masks: Counter[str] = Counter()
        """This counts the likely masks under the pattern that would leave them out."""
        self.jpeg_masks: Counter[str] = Counter()
        self.has_images_folder = False
        self.twins: dict[str, tuple[str, str]] = {}
        """This maps a pattern to two images of one sample, of which it would leave out the second."""
        self._folder = ""
        self._mask_folder: str | None = None
        self._previous = ("", "")
        self._judged = functools.lru_cache(2**15)(self._judge)  # A shuffled list changes its folder with each row.
        for name in names:
            self._add(name)

    def _add(self, name: str) -> None:
        self.images += 1
        folder, _, file = name.rpartition("/")
        if folder != self._folder:
            self._enter(folder)
        is_jpeg = file.lower().endswith(_JPEG)
        if self._mask_folder:
            counts = self.jpeg_masks if is_jpeg else self.masks
            counts[self._mask_folder] += 1
            return
        match = None if is_jpeg else _MASK_FILE.search(file)
        if match:
            self.masks[f"*{match[1]}{'*' if match[2] else ''}{match[3]}"] += 1
        sample, _, ending = file.partition(".")
        if sample == self._previous[0] and len(self.twins) < _SHOWN:
            self._note_twins(sample, self._previous[1], ending)
        self._previous = (sample, ending)

    def _enter(self, folder: str) -> None:
        self._folder = folder
        self._previous = ("", "")
        self._mask_folder = self._judged(folder)

    def _judge(self, folder: str) -> str | None:
        """Note the splits on a folder's path, and return the pattern of any folder of masks on it."""
        parts = folder.split("/", _LEVELS)[:_LEVELS]
        for depth, part in enumerate(parts):
            words = paths.words_in(part)
            if _names_masks(words):
                return pattern_for(part)
            self.has_images_folder |= not _IMAGE_WORDS.isdisjoint(words)
            other_words = [word for word in words if word not in paths.SPLIT_OF_WORD]
            if len(other_words) == len(words) - 1:
                self.splits["/".join(parts[:depth]), " ".join(other_words)].add(part)
        return None

    def _note_twins(self, sample: str, *endings: str) -> None:
        """Note images such as 7.jpg and 7.png. Those such as cat.1.jpg and cat.2.jpg only happen to start alike."""
        if endings[0] == endings[1] or any(re.search(r"\d", os.path.splitext(f"x.{end}")[0]) for end in endings):
            return
        image, other = sorted(endings, key=_likeness_to_a_mask)
        self.twins.setdefault(f"*.{pattern_for(other)}", (f"{sample}.{image}", f"{sample}.{other}"))


def _names_masks(words: list[str]) -> bool:
    telling = set(words) - _EMPTY_WORDS
    return bool(telling & _MASKS_WORDS) or (bool(telling) and telling <= _MASK_WORDS)


def _likeness_to_a_mask(ending: str) -> tuple[bool, bool, int]:
    name = f"x.{ending}".lower()
    return _MASK_FILE.search(name) is not None, not name.endswith(_JPEG), len(name)


def _doubts_about_splits(survey: _Survey, place: Place, is_folder: bool) -> list[str]:
    # In reverse, the latest of several years comes first.
    groups = {
        group: sorted(folders, reverse=True)
        for group, folders in survey.splits.items()
        if len(set(map(paths.split_of, folders))) > 1
    }
    if not groups:
        return []
    # The outermost come first, and `train_images` comes before `train_thumbnails`.
    first = min(groups, key=lambda group: (len(group[0].split("/")) * bool(group[0]), group[1] not in _IMAGE_WORDS))
    parent = first[0]
    folders = groups[first]
    train, val = paths.train_and_val(folders)
    found = (
        f"{place.key}: the folders {_shown(os.path.join(parent, name) for name in sorted(folders))} look like splits, "
        "and all are read as one set."
    )
    wanted = val if place.is_validation else train
    is_repeated = any(not group[0].startswith(parent) for group in groups)
    if is_repeated or not is_folder or not place.key.startswith("data."):
        others = [pattern_for(name) for name in folders if name != wanted]
        return [f"{found} To use only {wanted!r}, type: {place.keys_to_exclude(others)}"]
    keys = {"path": os.path.join(place.path, parent, wanted)}
    if not place.is_validation:
        keys["val_path"] = os.path.join(place.path, parent, val)
    return [f"{found} To keep them apart, type: {place.keys(**keys)}"]


def _doubts_about_masks(survey: _Survey, place: Place) -> list[str]:
    masks = survey.masks
    if survey.has_images_folder:  # Otherwise JPEG files in a folder named `mask` are rather photographs of masks.
        masks = masks + survey.jpeg_masks
    count = sum(masks.values())
    if count == survey.images:
        return []
    if masks:
        found = f"{count:,} files look like masks or labels"
        if survey.twins:
            found = f"some samples have several images, of which {found}"
        return [
            f"{place.key}: {found}, and are taken for images. "
            f"To leave them out, type: {place.keys_to_exclude(sorted(masks))}"
        ]
    if survey.twins:
        image, other = next(iter(survey.twins.values()))
        return [
            f"{place.key}: some samples have several images, such as {image!r} and {other!r}, and each counts as an "
            f"image. If the latter are masks or copies, type: {place.keys_to_exclude(sorted(survey.twins))}"
        ]
    return []


def _shown(names: Iterable[str]) -> str:
    names = list(names)
    text = ", ".join(map(repr, names[:_SHOWN]))
    if len(names) > _SHOWN:
        text += f" and {len(names) - _SHOWN:,} more"
    return text
