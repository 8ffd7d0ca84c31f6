"""Chooses a Parquet file's columns of images and of labels, from its schema and Hugging Face's notes in it."""

import json
from collections import Counter
from typing import Any, NamedTuple

from sslrun.data.index.labels import canonical
from sslrun.data.index.place import Place
from sslrun.errors import UserError, not_an_option

_IMAGE_NAMES = ("image", "img", "jpg", "png", "pixel_values")
_LABEL_NAMES = ("label", "labels", "class", "target", "category", "cls")


class Columns(NamedTuple):
    image: str
    leaf: int
    """The images' bytes are this one of the file's physical columns."""
    label: str | None
    classes: list[str] | None
    """These are the names of a `ClassLabel`, by number."""


def choose_columns(file: Any, place: Place, where: str) -> Columns:
    """Return the columns of a `pyarrow.parquet.ParquetFile`. Messages about it begin with `where`."""
    features = _features(file.schema_arrow)
    leaves = _binary_leaves(file, features)
    image = _image_column(list(leaves), file.schema_arrow.names, place.config.image_column, where)
    plain = [name for name in file.schema_arrow.names if _may_hold_labels(file, name)]
    label = _label_column(plain, file.schema_arrow.names, features, place, where)
    return Columns(image, leaves[image], label, _class_names(features.get(label or "")))


def _features(schema: Any) -> dict[str, Any]:
    """Return what the library `datasets` has noted about each column, if it wrote the file."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}
    return features if isinstance(features, dict) else {}


def _binary_leaves(file: Any, features: dict[str, Any]) -> dict[str, int]:
    """Return the columns that hold bytes, alone or in a struct, each with the number of its physical column."""
    leaves = {}
    for number in range(len(file.schema)):
        leaf = file.schema.column(number)
        if leaf.physical_type != "BYTE_ARRAY" or leaf.logical_type.type != "NONE" or leaf.max_repetition_level:
            continue
        name = leaf.path.removesuffix(".bytes")
        feature = features.get(name)
        is_other_medium = isinstance(feature, dict) and feature.get("_type") in ("Audio", "Video", "Pdf")
        if name in file.schema_arrow.names and not is_other_medium:
            leaves[name] = number
    return leaves


def _may_hold_labels(file: Any, name: str) -> bool:
    """Return whether a column holds numbers or texts, or lists of them."""
    leaves = map(file.schema.column, range(len(file.schema)))
    own = [leaf for leaf in leaves if leaf.path == name or leaf.path.startswith(f"{name}.")]
    if len(own) != 1 or own[0].max_repetition_level > 1 or (own[0].path != name and not own[0].max_repetition_level):
        return False
    return own[0].physical_type != "BYTE_ARRAY" or own[0].logical_type.type != "NONE"


def _image_column(binary: list[str], names: list[str], given: str | None, where: str) -> str:
    if not binary:
        raise UserError(
            f"{where} has no column with the bytes of one image a row. Its columns are: {', '.join(names)}.\n"
            "If it lists paths, save it as CSV and use data=filelist. Images behind links must be downloaded first."
        )
    if given is not None:
        return _named(given, names, binary, "data.image_column")
    usual = [name for name in binary if name.lower() in _IMAGE_NAMES]
    candidates = usual or binary
    if len(candidates) > 1:
        choices = " or ".join(f"data.image_column={name}" for name in candidates)
        raise UserError(f"{where} has several columns of images.\nAdd {choices}.")
    return candidates[0]


def _label_column(plain: list[str], names: list[str], features: dict[str, Any], place: Place, where: str) -> str | None:
    given = place.config.label_column
    if not place.reads_labels:
        return None
    if given is not None:
        return _named(given, names, plain, place.key_for("label_column"))
    with_classes = [name for name in plain if _class_names(features.get(name))]
    usual = [name for name in with_classes or plain if name.lower() in _LABEL_NAMES]
    candidates = usual or with_classes
    if len(candidates) > 1:
        choices = ", ".join(place.keys(label_column=name) for name in candidates)
        raise UserError(f"{where} has several columns of labels.\nAdd {choices} or {place.keys(label_column='none')}.")
    return candidates[0] if candidates else None


def _named(given: str, names: list[str], suitable: list[str], key: str) -> str:
    """Return the column that a key selects by its name, or by its number from 1."""
    numbered = {str(number): name for number, name in enumerate(names, start=1)}
    name = given if given in names else numbered.get(given)
    if name is None or name not in suitable:
        raise not_an_option(key, given, suitable or ["none"])
    return name


def _class_names(feature: Any) -> list[str] | None:
    """Return the names of a `ClassLabel`, or of a list of them, which each version of `datasets` notes otherwise."""
    if isinstance(feature, list) and feature:
        feature = feature[0]
    if isinstance(feature, dict) and "feature" in feature:
        feature = feature["feature"]
    if not (isinstance(feature, dict) and feature.get("_type") == "ClassLabel"):
        return None
    if not (isinstance(feature.get("names"), list) and feature["names"]):
        return None
    names = [canonical(str(name)) for name in feature["names"]]
    counts = Counter(names)
    # ImageNet has a crane that flies and one that lifts.
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]
