"""Finds the teacher's channels among the student's, which may have more bands or another scale."""

import numpy as np

from sslrun.data.config import DataConfig
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.errors import UserError
from sslrun.teacher.config import TeacherConfig
from sslrun.teacher.spec import TeacherInput
from sslrun.weights.network import Network


def teacher_input(teacher: Network, config: TeacherConfig, data: DataConfig) -> TeacherInput:
    """Return how the teacher's input follows from the images of the settled `data`, or raise a UserError."""
    own = teacher.preprocessing
    students = PixelFormat.of(data)
    count = teacher.model.in_channels
    for key, values in (("mean", config.mean), ("std", config.std)):
        if values is not None and len(values) != count:
            raise UserError(f"teacher.{key} has {len(values)} values, and the teacher has {count} channels.")
    if own.pixel_format is not None:
        return _on_its_own_scale(teacher, own.pixel_format, students)
    channels = _channels(count, students)
    # Published weights for many bands may come with no statistics but the default ones for RGB.
    mean = own.mean if len(own.mean) == count else data.mean
    std = own.std if len(own.std) == count else data.std
    return TeacherInput(own.size, channels, mean, std)


def _channels(count: int, students: PixelFormat | None) -> list[int]:
    available = 3
    if students is not None:
        available = students.channel_count
    if count == 3 and students is not None:
        if students.rgb_channels is None:
            raise UserError(
                f"The teacher takes RGB images, and the student gets {available} channels.\n"
                "Name the red, green and blue bands, as data.rgb_bands=[3,2,1] does for Sentinel-2."
            )
        return list(students.rgb_channels)
    if count != available:
        raise UserError(
            f"The teacher takes {count} channels, and the student gets {available}.\n"
            "Choose the teacher's bands with data.channels, or another teacher."
        )
    return list(range(count))


def _on_its_own_scale(teacher: Network, own: PixelFormat, students: PixelFormat | None) -> TeacherInput:
    """Return the input of a teacher that sslrun trained on deep images, which keeps the scale of its own run."""
    if students is None or students.band_count != own.band_count or not set(own.channels) <= set(students.channels):
        raise UserError(
            f"The teacher takes the bands {list(own.channels)} of deep images with {own.band_count} bands, and the "
            "student does not get all of those.\nChoose them with data.channels, or choose another teacher."
        )
    for key in ("scaling", "window"):
        if getattr(own, key) != getattr(students, key):
            raise UserError(
                f"The teacher was trained with data.{key}={own.keys()[key]}, and this run has {students.keys()[key]}.\n"
                "Give this run the teacher's value."
            )
    channels = [students.channels.index(band) for band in own.channels]
    mean = np.array(teacher.preprocessing.mean)
    std = np.array(teacher.preprocessing.std)
    if own.scaling == "dataset":
        own_range = np.array(own.high) - np.array(own.low)
        low = np.array(students.low)[channels]
        students_range = np.array(students.high)[channels] - low
        # Through the files' own values, from the teacher's scale to the student's.
        mean = (np.array(own.low) + mean * own_range - low) / students_range
        std = std * own_range / students_range
    return TeacherInput(teacher.preprocessing.size, channels, mean.tolist(), std.tolist())
