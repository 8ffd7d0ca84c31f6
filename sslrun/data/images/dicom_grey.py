"""Takes a grey DICOM image through the modality LUT, a window and inversion, as part 3 of the standard does in C.11."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sslrun.data.source import Window


class GreyScale:
    def __init__(self, header: Any, frame: int) -> None:
        """`header` is pydicom's Dataset."""
        self._header = header
        self._modality = _holder(header, frame, "PixelValueTransformationSequence")
        self._voi = _holder(header, frame, "FrameVOILUTSequence")
        self._has_table = bool(self._modality.get("ModalityLUTSequence"))
        self._slope = _number(self._modality.get("RescaleSlope")) or 1.0
        self._intercept = _number(self._modality.get("RescaleIntercept")) or 0.0
        self.mapped_type: np.dtype | None = None
        """This is the type of the values after the modality LUT, or None if that leaves them as they are."""
        if self._has_table:
            self.mapped_type = np.dtype(np.uint16)
        elif (self._slope, self._intercept) != (1, 0):
            self.mapped_type = np.dtype(np.float64)

    def shown(self, stored: np.ndarray, window: Window) -> np.ndarray:
        """Return values that grow from black to white: in the modality's unit, or with a window from 0 to 1."""
        values = self._in_modality_units(stored)
        if window is not None:
            values = self._through(window, values)
        if self._header.PhotometricInterpretation != "MONOCHROME1":
            return values
        if window is not None:
            return 1 - values
        return self._sum_of_extremes() - values

    def padding(self) -> float | None:
        """Return the shown value that fills what the scanner did not see, such as the corners of a CT slice."""
        header = self._header
        stored = header.get("PixelPaddingValue")
        # A table may give the padding the same entry as measurements.
        if not isinstance(stored, int) or self._has_table:
            return None
        if header.get("PixelRepresentation") and stored >= 2**15:  # Some scanners write a negative one as unsigned.
            stored -= 2**16
        return float(self.shown(np.array([stored]), None)[0])

    def _in_modality_units(self, stored: np.ndarray) -> np.ndarray:
        if self._has_table:
            return self._looked_up(stored, self._modality.ModalityLUTSequence[0])
        if self.mapped_type is None:
            return stored
        return stored.astype(np.float64) * self._slope + self._intercept

    def _looked_up(self, values: np.ndarray, table: Any) -> np.ndarray:
        """Return the entries of a table, whose ends serve the values beyond it. pydicom's places overflow 8 bits."""
        count = table.LUTDescriptor[0] or 2**16
        entries = table.LUTData
        if isinstance(entries, bytes):
            order = "<" if self._header.file_meta.TransferSyntaxUID.is_little_endian else ">"
            entries = np.frombuffer(entries, f"{order}u2" if len(entries) >= 2 * count else np.uint8)
        places = np.rint(values.astype(np.float64) - table.LUTDescriptor[1]).clip(0, count - 1)
        return np.array(entries, np.uint16, ndmin=1)[places.astype(np.intp)]

    def _sum_of_extremes(self) -> float:
        """Return the least possible value plus the greatest. Inversion swaps the two, and so keeps the range."""
        header = self._header
        if self._has_table:
            return 2 ** int(self._modality.ModalityLUTSequence[0].LUTDescriptor[2]) - 1
        if "BitsStored" not in header:
            return 0
        stored = -1 if header.PixelRepresentation else 2 ** int(header.BitsStored) - 1
        if self.mapped_type is None:
            return stored
        return stored * self._slope + 2 * self._intercept

    def _through(self, window: Window, values: np.ndarray) -> np.ndarray:
        if window is not None and window != "file":
            return _linear(values, window[0] - 0.5, window[1] - 1)
        voi = self._voi
        if voi.get("VOILUTSequence"):
            table = voi.VOILUTSequence[0]
            return np.minimum(self._looked_up(values, table) / (2 ** table.LUTDescriptor[2] - 1), 1)
        centre = _number(voi.get("WindowCenter"))
        width = _number(voi.get("WindowWidth"))
        if centre is None or width is None or width <= 0:
            finite = values[np.isfinite(values)]
            low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
            return _linear(values, (low + high) / 2, high - low)
        function = voi.get("VOILUTFunction")
        if function == "SIGMOID":
            return 0.5 + np.tanh(2 * (values - centre) / width) / 2
        if function == "LINEAR_EXACT" or width < 1:
            return _linear(values, centre, width)
        return _linear(values, centre - 0.5, width - 1)


def _linear(values: np.ndarray, centre: float, width: float) -> np.ndarray:
    if width <= 0:
        return (values > centre).astype(np.float64)
    return ((values - float(centre)) / width + 0.5).clip(0, 1)


def _holder(header: Any, frame: int, sequence: str) -> Any:
    """Return the Dataset with a frame's settings. An enhanced file has them for each frame, or for all together."""
    own = list(header.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    for groups in [*own, *(header.get("SharedFunctionalGroupsSequence") or [])]:
        if groups.get(sequence):
            return groups[sequence][0]
    return header


def _number(value: Any) -> float | None:
    """Return the first number of an element, or None if it is absent or empty."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        value = next(iter(value), None)
    if value is None or value == "":
        return None
    return float(value)
