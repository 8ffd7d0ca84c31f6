"""Recognises the names of images, tar files and splits, and refuses paths that are not there."""

import os
import re

from sslrun.data.images.signatures import START_BYTES, format_of
from sslrun.errors import UserError, did_you_mean

PLAIN_EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm")
"""Masks have these extensions. Where a list names files of several kinds, these are its images."""
DICOM_EXTENSIONS = (".dcm", ".dicom", ".dic", ".ima")
HEIC_EXTENSIONS = (".heic", ".heif", ".hif")
EXTENSIONS = (
    *PLAIN_EXTENSIONS,
    *(".mpo", ".pnm", ".pbm", ".pfm", ".tga", ".avif", ".jp2", ".j2k", ".j2c", ".jpf", ".jpx", ".npy"),
    *DICOM_EXTENSIONS,
    *HEIC_EXTENSIONS,
)
_TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabeled"),
}
_TRAINING_ORDER = ("train", "unlabeled", None, "val", "test")
_VALIDATION_ORDER = ("val", "test", None, "train", "unlabeled")


def words_in(name: str) -> list[str]:
    """Return a name's runs of letters in lower case, such as `train` of train2017."""
    return re.findall("[a-z]+", name.lower())


def split_of(name: str) -> str | None:
    """Return the last split that a name mentions, or None."""
    words = words_in(re.sub("(?<=[a-z])(?=[A-Z])", " ", name))  # As in trainLabels.csv.
    return next(filter(None, map(SPLIT_OF_WORD.get, reversed(words))), None)


def train_and_val(names: list[str]) -> tuple[str, str]:
    """Return which of two or more splits would serve for training and for validation. Among equals, it is the first."""
    train = min(names, key=lambda name: _TRAINING_ORDER.index(split_of(name)))
    others = [name for name in names if name != train]
    return train, min(others, key=lambda name: _VALIDATION_ORDER.index(split_of(name)))


def named_as_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def named_as_plain_image(name: str) -> bool:
    return name.lower().endswith(PLAIN_EXTENSIONS)


def named_as_tar(name: str) -> bool:
    """Return whether this is a tar file's name. Compressed ones count, so that they are refused as what they are."""
    return name.lower().endswith(_TAR_ENDINGS)


def lacks_extension(name: str) -> bool:
    return not re.search(r"\.[A-Za-z][A-Za-z0-9]{0,7}~?$", name)


def has_signature(start: bytes) -> bool:
    return format_of(start) not in (None, "NPY")


def starts_as_image(path: str) -> bool:
    return has_signature(start_of(path))


def start_of(path: str) -> bytes:
    """Return the first bytes of a file, or none if it is no readable file."""
    if not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(START_BYTES)
    except OSError:
        return b""


def for_the_system(name: str) -> str:
    """Return a name in a form that the file system takes. One that the locale cannot spell is taken as UTF-8."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(name.encode(errors="surrogateescape"))
    return name


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def require_folder(path: str, key: str, for_a_file: str = "Give a folder.") -> None:
    if os.path.isdir(path):
        return
    if os.path.exists(path):
        raise UserError(f"{key}: {path!r} is a file. {for_a_file}")
    raise missing(path, key, "the folder")


def require_file(path: str, key: str, for_a_folder: str) -> None:
    if os.path.isdir(path):
        raise UserError(f"{key}: {path!r} is a folder. {for_a_folder}")
    if not os.path.exists(path):
        raise missing(path, key, "the file")
    if not os.path.isfile(path):
        raise UserError(f"{key}: {path!r} is a pipe or a device. Save its content in a file.")


def missing(path: str, key: str, what: str) -> UserError:
    parent, name = os.path.split(path)
    siblings = []
    if os.path.isdir(parent) and os.access(parent, os.R_OK):
        siblings = os.listdir(parent)
    return UserError(f"{key}: {what} {path!r} does not exist.{did_you_mean(name, siblings)}")
