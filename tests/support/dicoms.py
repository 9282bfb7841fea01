"""DICOM files for tests: made to order, or pydicom's samples."""

import warnings
from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.data import get_testdata_file


def sample(name):
    """One of the files that pydicom and pydicom-data install. It is never downloaded."""
    return Path(get_testdata_file(name, download=False))


def item(**tags):
    """A tuple gives a tag's VR and its value."""
    made = Dataset()
    for keyword, value in tags.items():
        if isinstance(value, tuple):
            made.add_new(keyword, *value)
        else:
            setattr(made, keyword, value)
    return made


def save_dicom(path, values=None, syntax=uid.ExplicitVRLittleEndian, **tags):
    """Writes an image of these stored values or, without any, another object. Tags may be odd."""
    usual = {"SOPClassUID": uid.SecondaryCaptureImageStorage, "SOPInstanceUID": "1.2.3"}
    if values is not None:
        values = np.asarray(values)
        is_colour = values.ndim == 3 and "NumberOfFrames" not in tags
        rows, columns = values.shape[:2] if is_colour else values.shape[-2:]
        bits = values.itemsize * 8
        usual |= {"Rows": rows, "Columns": columns, "BitsAllocated": bits}
        usual |= {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"}
        if is_colour:
            usual |= {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB"}
            usual |= {"PlanarConfiguration": 0}
        if values.dtype.kind == "f":
            usual["FloatPixelData" if bits == 32 else "DoubleFloatPixelData"] = values.tobytes()
        else:
            usual |= {"BitsStored": bits, "PixelRepresentation": int(values.dtype.kind == "i")}
            usual |= {"PixelData": values.tobytes()}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        made = item(**usual | tags)
        made.file_meta = FileMetaDataset(item(TransferSyntaxUID=syntax))
        made.save_as(path, enforce_file_format=True)
    return Path(path)
