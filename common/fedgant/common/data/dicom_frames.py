"""The stored values of a DICOM file's first frame, unpacked if they are compressed.

imagecodecs unpacks the kinds of JPEG, as a plugin of pydicom, so that a site's pixels do not
depend on what else it has installed. Of pydicom's usual plugins, pylibjpeg-libjpeg is under the
GPL, and GDCM ends the process at some damaged files.
"""

import functools
import os
import struct
from importlib.util import find_spec
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataset import FileDataset
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels.decoders.base import Decoder, DecodeRunner
from pydicom.pixels.utils import as_pixel_options

from fedgant.common.data.dicom_files import DAMAGED, PixelElement
from fedgant.common.data.pixels import PixelError

_JPEG = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes)
_ITEM, _END_OF_ITEMS = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
_START_OF_FRAME = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)


def syntax_of(tags: FileDataset) -> uid.UID:
    if stated := tags.file_meta.get("TransferSyntaxUID"):
        return uid.UID(stated)
    return uid.ExplicitVRLittleEndian if tags.original_encoding[1] else uid.ExplicitVRBigEndian


def first_frame(
    tags: FileDataset, element: PixelElement, stream: BinaryIO
) -> tuple[NDArray[Any], str]:
    """The values, and their photometric interpretation, which unpacking may have changed."""
    decoder = _decoder(syntax := syntax_of(tags))
    options = as_pixel_options(tags, pixel_keyword=element.keyword, pixel_vr=element.vr)
    options["planar_configuration"] = options.get("planar_configuration") or 0
    below = 0
    if decoder.is_native:
        samples = 2 if tags.PhotometricInterpretation == "YBR_FULL_422" else tags.SamplesPerPixel
        bits = tags.Rows * tags.Columns * samples * tags.BitsAllocated
        if not bits * options["number_of_frames"] / 8 <= element.length <= _bytes_left(stream):
            raise PixelError(DAMAGED)
        # An older file may keep its values in the high bits.
        if tags.get("BitsStored", 0) <= (tags.get("HighBit") or -1) < tags.BitsAllocated:
            below = tags.HighBit + 1 - tags.BitsStored
            options["bits_stored"] += below
    else:
        _check_fragments(stream)
        frames, offsets = options["number_of_frames"], options.pop("extended_offsets", None)
        packed = get_frame(stream, 0, number_of_frames=frames, extended_offsets=offsets)
        # The limit on an image's size was checked on the tags, but a decoder goes by the frame.
        if syntax != uid.RLELossless and _size_of(packed, syntax) != (tags.Rows, tags.Columns):
            raise PixelError(DAMAGED)
        stream, options["number_of_frames"] = BytesIO(encapsulate([packed])), 1
    values, found = decoder.as_array(stream, index=0, raw=True, **options)
    return values >> below if below else values, str(found["photometric_interpretation"])


def is_available(_syntax: str) -> bool:
    """pydicom asks this of a plugin."""
    return True


def unpack(packed: bytes, runner: DecodeRunner) -> bytes:
    """pydicom calls this with a frame in any kind of JPEG."""
    import imagecodecs

    if runner.transfer_syntax in uid.JPEGTransferSyntaxes:
        # With the same space on both sides, the colours stay as they are stored.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(packed, colorspace=space, outcolorspace=space)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(packed)
    else:
        values = imagecodecs.jpeg2k_decode(packed)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    is_planar = values.shape[:2] != (runner.rows, runner.columns)
    runner.set_option("planar_configuration", int(is_planar))
    return np.asarray(values).astype(runner.pixel_dtype, copy=False).tobytes()


@functools.cache
def _decoder(syntax: uid.UID) -> Decoder:
    decoder = Decoder(syntax)
    if syntax in (*_JPEG, *uid.JPEG2000TransferSyntaxes):
        if not find_spec("imagecodecs"):
            raise PixelError("its pixels are compressed. To read them, `pip install imagecodecs`")
        decoder.add_plugin("imagecodecs", (__name__, "unpack"))
    elif syntax == uid.RLELossless:
        decoder.add_plugin("pydicom", ("pydicom.pixels.decoders.rle", "_decode_frame"))
    elif syntax not in uid.UncompressedTransferSyntaxes:
        raise PixelError(
            "its transfer syntax is video, or another that cannot be read. Export it uncompressed, "
            "or as JPEG, JPEG-LS, JPEG 2000 or RLE"
        )
    return decoder


def _size_of(packed: bytes, syntax: uid.UID) -> tuple[int, ...]:
    """The height and width that a frame's own header states."""
    if syntax not in _JPEG:
        place = 0
        while not packed.startswith(b"\xff\x4f\xff\x51", place):
            # Some frames are whole .jp2 files. pydicom would go round a box of no length forever.
            length, kind = struct.unpack_from(">I4s", packed, place)
            if kind != b"jp2c" and length < 8:
                raise PixelError(DAMAGED)
            place += 8 if kind == b"jp2c" else length
        right, bottom, left, top = struct.unpack_from(">4I", packed, place + 8)
        return bottom - top, right - left
    place = 2
    while (marker := packed[place + 1]) not in _START_OF_FRAME:
        place += 1 if marker == 0xFF else 2 + int.from_bytes(packed[place + 2 : place + 4])
    # libjpeg fills a frame that was cut short with grey, and says nothing.
    if packed.rfind(b"\xff\xd9") < place:
        raise PixelError(DAMAGED)
    return struct.unpack_from(">2H", packed, place + 5)


def _check_fragments(stream: BinaryIO) -> None:
    """Raises if the file ends within its compressed frames."""
    start, left = stream.tell(), _bytes_left(stream)
    while left and (head := stream.read(8))[:4] != _END_OF_ITEMS:
        length = int.from_bytes(head[4:], "little")
        if head[:4] != _ITEM or (left := left - 8 - length) < 0:
            raise PixelError(DAMAGED)
        stream.seek(length, os.SEEK_CUR)
    stream.seek(start)


def _bytes_left(stream: BinaryIO) -> int:
    start, end = stream.tell(), stream.seek(0, os.SEEK_END)
    stream.seek(start)
    return end - start
