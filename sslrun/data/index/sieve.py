"""Decides which files of a folder or a tar file are images, and counts those that a user might miss."""

import io
import mimetypes
import os
import re
import tokenize
from collections import Counter
from collections.abc import Callable

from sslrun.data.images.npy import image_header
from sslrun.data.images.signatures import format_of, is_dicom_without_image, missing_extra
from sslrun.data.index import paths

_OTHER_IMAGES = {
    *(".jxl", ".jxr", ".bpg", ".qoi", ".apng", ".psd", ".xcf", ".ico", ".icns", ".dds", ".pcx", ".sgi", ".svg"),
    *(".exr", ".hdr", ".dpx", ".pam", ".dib", ".xbm", ".xpm", ".ras", ".eps"),
    *(".raw", ".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw"),
    *(".nii", ".mha", ".mhd", ".nrrd", ".mgz", ".mrc", ".dm3", ".dm4"),
    *(".czi", ".nd2", ".lif", ".lsm", ".oib", ".oir", ".ims", ".vsi", ".svs", ".ndpi", ".mrxs", ".scn"),
    *(".img", ".ecw", ".sid", ".ntf", ".nitf", ".bil", ".bip", ".bsq", ".hdf", ".nc", ".fits", ".fit", ".npz"),
    *(".3fr", ".erf", ".iiq", ".mrw", ".x3f", ".psb", ".jph", ".jls", ".jng", ".wmf", ".emf", ".ktx", ".basis"),
    *(".h5", ".hdf5", ".mat", ".btf", ".tf8", ".qptiff", ".bif", ".vms", ".oif", ".zvi", ".mnc", ".grib", ".pdf"),
    *(".mp4", ".m4v", ".avi", ".mov", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"),
}
"""These are the extensions of photographs, raw files, scans, slides, maps and videos that sslrun does not read."""
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_LOOKS = 20
"""This many files of an unknown extension are looked into, to see whether they are images."""
_SIDE_FILE = re.compile(r"(^|[/._ -])(labels?|targets?|masks?)\.npy$", re.IGNORECASE)
_MOST_ARRAYS_AN_IMAGE = 4
"""Up to this many .npy files for each other image are taken for its labels, features or depth map."""


class Sieve:
    def __init__(self, arrays: bool = False) -> None:
        """With `arrays`, .npy files may be images."""
        self._arrays = arrays
        self._images = 0
        self._arrays_passed_over = 0
        self._dicom_objects = 0
        self._unsupported: Counter[str] = Counter()
        self._lacking_extra: Counter[str] = Counter()
        self._missing_extras = {format: missing_extra(format) for format in ("DICOM", "HEIC")}
        self._met: Counter[str] = Counter()
        self._image_extensions: set[str] = set()

    def admits(self, name: str, read_start: Callable[[], bytes]) -> bool:
        """Return whether a file is an image. `read_start` gives its first bytes, and is called only if need be."""
        admitted = self._judge(name.lower(), read_start)
        self._images += admitted
        return admitted

    @property
    def has_missed_the_images(self) -> bool:
        """Return whether the .npy files are so many that they must be the images, and a sieve with `arrays` is due."""
        return not self._arrays and self._arrays_passed_over > _MOST_ARRAYS_AN_IMAGE * self._images

    def warnings(self, key: str) -> list[str]:
        found = []
        if self._unsupported:
            counts = ", ".join(f"{count:,} {extension}" for extension, count in sorted(self._unsupported.items()))
            found.append(
                f"{key}: passed over files in formats that sslrun does not read ({counts}). "
                "Convert them to TIFF or PNG, which keep their depth."
            )
        for format, count in sorted(self._lacking_extra.items()):
            found.append(f"{key}: passed over {count:,} {format} files. Run {self._missing_extras[format]}.")
        if self._dicom_objects:
            found.append(f"{key}: passed over {self._dicom_objects:,} DICOM files without an image, such as reports.")
        if self._arrays_passed_over:
            found.append(
                f"{key}: passed over {self._arrays_passed_over:,} .npy files, which seem to be labels, masks or other "
                "data beside the images. To use them as images, name them in a file list."
            )
        return found

    def _judge(self, name: str, read_start: Callable[[], bytes]) -> bool:
        if name.endswith(paths.PLAIN_EXTENSIONS):
            return True
        if name.endswith(".npy"):
            is_image = self._arrays and not _SIDE_FILE.search(name) and _may_be_image(read_start())
            self._arrays_passed_over += not is_image
            return is_image
        if name.endswith(paths.HEIC_EXTENSIONS):
            return self._is_readable("HEIC", b"")
        if name.endswith(paths.DICOM_EXTENSIONS):
            return self._is_readable("DICOM", read_start())
        if paths.named_as_image(name):
            return True
        if paths.lacks_extension(name):
            start = read_start()
            return paths.has_signature(start) and self._is_readable(format_of(start), start)
        self._note_other(name, read_start)
        return False

    def _is_readable(self, format: str | None, start: bytes) -> bool:
        if format == "DICOM" and is_dicom_without_image(start):
            self._dicom_objects += 1
            return False
        if format and self._missing_extras.get(format):
            self._lacking_extra[format] += 1
            return False
        return True

    def _note_other(self, name: str, read_start: Callable[[], bytes]) -> None:
        stem, extension = os.path.splitext(name)
        if extension in _COMPRESSED:
            extension = os.path.splitext(stem)[1] + extension
        self._met[extension] += 1
        if self._met[extension] == 1 and _is_known_format(extension):
            self._image_extensions.add(extension)
        # Looking into every label file would take too long.
        is_worth_a_look = self._met[extension] <= _LOOKS and extension not in self._image_extensions
        if is_worth_a_look and paths.has_signature(read_start()):
            self._image_extensions.add(extension)
        if extension in self._image_extensions:
            self._unsupported[extension] += 1


def _is_known_format(extension: str) -> bool:
    """Return whether an extension, such as .cr2 or .png.gz, is that of images."""
    inner = "." + extension.lstrip(".").partition(".")[0]
    media_type = mimetypes.guess_type(f"a{inner}")[0] or ""
    return inner in _OTHER_IMAGES or paths.named_as_image(inner) or media_type.startswith("image/")


def _may_be_image(start: bytes) -> bool:
    """Return false for an array of another shape or type. A file that is no array is reported when it is read."""
    if format_of(start) != "NPY":
        return True
    try:
        image_header(io.BytesIO(start))
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        return False
    return True
