"""Recognises the format of an image file by its first bytes."""

import importlib.util
import re

START_BYTES = 512
"""This many bytes from the start of a file tell its format, and the kind of object in a DICOM file."""

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    # DICOM's first 128 bytes are free, and often those of a TIFF file. Old files start at their first element.
    "DICOM": rb".{128}DICM|\x02\0[\0-\x10]\0(UL|OB|UI)|\x08\0[\0\x05\x08\x12\x16]\0(UL|CS|DA|UI|.\0\0\0)",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0",
    "JP2": rb"\0\0\0\x0cjP  \r\n\x87\n",
    "J2K": rb"\xff\x4f\xff\x51",
    "AVIF": rb"....ftyp(avi[fs]|(mif1|msf1)(....){1,8}avi[fs])",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)",
    "NPY": rb"\x93NUMPY",
}
_ANY = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), sign) for name, sign in _SIGNATURES.items()), re.DOTALL)

_MODULE_OF_FORMAT = {"DICOM": "pydicom", "HEIC": "pillow_heif"}

# The file's header names the class of its object, whose numbers are in part 6 of the standard. These have no pixels:
# DICOMDIR, spectra, waveforms, presentation states, raw data, registrations, surfaces, value maps, reports, documents,
# and radiotherapy's structures, plans and records.
_DICOM_WITHOUT_IMAGE = re.compile(
    rb"\x02\0\x02\0UI..1\.2\.840\.10008\."
    rb"(1\.3\.10|5\.1\.4\.1\.1\.(4\.2|(9|11|68|88|104)\.[\d.]+|66(\.[12356])?|67|481\.([3-9]|1\d|2[0-25])))(?![\d.])",
    re.DOTALL,
)


def format_of(start: bytes) -> str | None:
    match = _ANY.match(start)
    return match.lastgroup if match else None


def is_dicom_without_image(start: bytes) -> bool:
    return bool(_DICOM_WITHOUT_IMAGE.search(start))


def missing_extra(format: str | None) -> str | None:
    """Return the command that installs this format's reader, or None if it is there."""
    if format not in _MODULE_OF_FORMAT or importlib.util.find_spec(_MODULE_OF_FORMAT[format]):
        return None
    return f"pip install 'sslrun[{format.lower()}]', which brings {_MODULE_OF_FORMAT[format].replace('_', '-')}"
