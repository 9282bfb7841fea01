"""Reads DICOM files with pydicom, in such a way that no tag's value gets into a message."""

import logging
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

import pydicom
from pydicom import uid
from pydicom.dataset import FileDataset
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.tag import Tag

from fedgant.common.data.pixels import PixelError
from fedgant.common.limits import MAX_DEFLATED_DICOM_BYTES

# pydicom quotes any value that it finds odd, such as a name that is too long, in a warning and in
# its log. Every warning goes through `misc`. A filter alone would not hold, since another thread's
# `catch_warnings` can take it away.
vars(pydicom.misc)["warnings"] = SimpleNamespace(warn=lambda *_, **__: None)
warnings.filterwarnings("ignore", module="pydicom")
pydicom.config.logger.setLevel(logging.CRITICAL)
pydicom.config.logger.propagate = False

DAMAGED = "it is a damaged or incomplete DICOM file. Export it again, or remove it"
_WHOSE = ("PatientID", "PatientName", "StudyInstanceUID")


def patient_and_study(file: Path) -> tuple[str, ...]:
    """The patient's ID and name, and the study's UID. Never show or store them."""
    with opened(file, Tag(_WHOSE[-1]) + 1) as (tags, _):
        return tuple(str(tags.get(keyword) or "").strip(" \0") for keyword in _WHOSE)


@contextmanager
def opened(file: Path, stop: int) -> Iterator[tuple[FileDataset, BinaryIO]]:
    """Gives the tags below `stop`, and the rest of the file.

    Any failure in the block becomes a PixelError in our own words, since pydicom's quote values.
    """
    try:
        with file.open("rb") as stream:
            _check_deflated_size(stream)
            stream.seek(0)
            tags = read_partial(stream, lambda tag, _vr, _length: tag >= stop, force=True)
            yield tags, tags.buffer or stream  # type: ignore[misc]
    except PixelError:
        raise
    except OSError as error:
        problem = f"{error.strerror}. Replace or remove it" if error.errno else DAMAGED
        raise PixelError(problem) from None
    except Exception:
        raise PixelError(DAMAGED) from None


def _check_deflated_size(stream: BinaryIO) -> None:
    """pydicom unpacks a deflated file whole, and a megabyte can stand for a gigabyte."""
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, _vr, _length: tag.group != 2)
    if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof and (packed := stream.read(1 << 14)):
        if (size := size + len(inflater.decompress(packed))) > MAX_DEFLATED_DICOM_BYTES:
            raise PixelError(
                f"it unpacks to over {MAX_DEFLATED_DICOM_BYTES >> 20} MiB. Export it in another "
                "transfer syntax than deflated"
            )
