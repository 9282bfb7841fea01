"""Reads DICOM files with pydicom, in such a way that no tag's value gets into a message."""

import logging
import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
_PIXELS = {Tag(name): name for name in ("FloatPixelData", "DoubleFloatPixelData", "PixelData")}
_FIRST_PIXEL_TAG = min(_PIXELS)
_IMAGE_CLASS = re.compile("(Image|Map|Volume) Storage")


@dataclass(frozen=True)
class PixelElement:
    """The head of the element that holds a file's pixels."""

    keyword: str
    vr: str
    length: int


def is_image(file: Path) -> bool:
    """Whether a file is meant to be an image, unlike a report, a segmentation or a DICOMDIR.

    Its class decides, so that an image which has lost its pixels does not pass for a report.
    """
    with opened(file, Tag("SOPClassUID") + 1) as (tags, _):
        kind = uid.UID(tags.file_meta.get("MediaStorageSOPClassUID") or tags.get("SOPClassUID", ""))
        if kind.keyword:
            return bool(_IMAGE_CLASS.search(kind.name))
    with opened(file) as (tags, stream):
        return bool(pixel_element(tags, stream) or (tags.preamble and not tags))


def pixel_element(tags: FileDataset, stream: BinaryIO) -> PixelElement | None:
    """Reads on from the end of the tags to the first byte of the pixels, if there are any."""
    order = "<" if tags.original_encoding[1] else ">"
    if len(head := stream.read(8)) < 8:
        return None
    group, number, length = struct.unpack(f"{order}HHL", head)
    if not (keyword := _PIXELS.get(Tag(group, number))):
        return None
    # Some files are not as explicit, or as implicit, as their transfer syntax says.
    if head[4:] not in (b"OB\0\0", b"OW\0\0", b"OF\0\0", b"OD\0\0", b"UN\0\0"):
        return PixelElement(keyword, "OW", length)
    return PixelElement(keyword, head[4:6].decode(), *struct.unpack(f"{order}L", stream.read(4)))


def patient_and_study(file: Path) -> tuple[str, ...]:
    """The patient's ID and name, and the study's UID. Never show or store them."""
    with opened(file, Tag(_WHOSE[-1]) + 1) as (tags, _):
        return tuple(str(tags.get(keyword) or "").strip(" \0") for keyword in _WHOSE)


@contextmanager
def opened(file: Path, stop: int = _FIRST_PIXEL_TAG) -> Iterator[tuple[FileDataset, BinaryIO]]:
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
