"""Deep, multi-band and DICOM files, and a check of what is read from them."""

import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian

from sslrun.data.images.decode import ImageFile

PATIENT = {"PatientName": "Quixote^Zebedee", "PatientID": "ZQ99417", "PatientBirthDate": "19310417"}


def random_values(shape, dtype, seed=0):
    """Integers cover their type's range."""
    random = np.random.default_rng(seed)
    native = np.dtype(dtype).newbyteorder("=")
    if native.kind == "f":
        return random.normal(0, 500, shape).astype(dtype)
    return random.integers(np.iinfo(native).min, np.iinfo(native).max, shape, native, endpoint=True).astype(dtype)


def assert_reads_as(path, expected):
    """The header, the whole image and some boxes of it agree with [height, width, bands]."""
    picture = ImageFile(str(path))
    dtype = expected.dtype.newbyteorder("=")
    assert (*picture.shape, picture.bands.count) == expected.shape
    assert picture.bands.dtype == picture.values().dtype == dtype
    np.testing.assert_array_equal(picture.values(), expected)
    random = np.random.default_rng(0)
    for _ in range(3):
        top, left = random.integers(0, picture.shape).tolist()
        height, width = random.integers(1, np.subtract(picture.shape, (top, left)), endpoint=True).tolist()
        box = picture.values((top, left, height, width))
        np.testing.assert_array_equal(box, expected[top : top + height, left : left + width])
    return picture


def dicom(values, photometric="MONOCHROME2", bits=None, **elements):
    """Return a CT image of a made-up patient, to be saved by `save_dicom`."""
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID = CTImageStorage
    dataset.set_pixel_data(values, photometric, bits or 8 * values.itemsize)
    dataset.update(PATIENT | elements)
    return dataset


def save_dicom(path, dataset):
    dataset.save_as(path, enforce_file_format=True)
    return str(path)
