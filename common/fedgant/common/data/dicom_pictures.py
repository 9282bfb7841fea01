"""From a DICOM file's stored values to the uint8 pixels that a run takes.

The steps are those of the standard's part 3, C.11: rescaling, then a window. pydicom's functions
for them skip the tags of enhanced files, and do not say which of their results is white.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.dataset import FileDataset
from pydicom.multival import MultiValue
from pydicom.pixels.processing import apply_color_lut, convert_color_space

from fedgant.common.config.data import Window
from fedgant.common.data import dicom_files, dicom_frames, pixels
from fedgant.common.data.conversion_notes import Change, Decoded
from fedgant.common.data.pixels import PixelError, Pixels
from fedgant.common.limits import MAX_COSTLY_IMAGE_PIXELS, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from fedgant.common.plan import ImageSpec

_Values = NDArray[Any]
_Converted = tuple[Pixels, Window | None]
"""The picture, and the span of its values if a window decides their brightness or could."""


def conform(
    file: Path, spec: ImageSpec, taking: Callable[[float], AbstractContextManager[None]]
) -> Decoded:
    """Converts a file's first frame. `taking` waits for a share of the memory for decoding."""
    changes: set[Change] = set()
    with dicom_files.opened(file) as (tags, stream):
        if not (element := dicom_files.pixel_element(tags, stream)):
            raise PixelError(
                dicom_files.DAMAGED
                if dicom_files.is_image(file)
                else "it is a DICOM file without an image, such as a report. Leave it out"
            )
        with taking(_memory_share(tags)):
            values, colours = dicom_frames.first_frame(tags, element, stream)
            if colours in ("MONOCHROME1", "MONOCHROME2") and values.ndim == 2:
                levels, span = _grey(values, tags, spec.window, changes)
            else:
                levels, span = _colour(values, colours, tags, spec.window, changes)
            plain = Image.fromarray(levels)
            most = np.count_nonzero(plain.histogram()) if "stored-bits" in changes else 256
            small = pixels.fitted(plain, spec.shape, changes)
        if int(tags.get("NumberOfFrames") or 1) > 1:
            changes.add("frames")
        if str(tags.get("BurnedInAnnotation")).strip().upper() == "YES":
            changes.add("burned-in")
        return Decoded(small, changes, span, int(most))


def _memory_share(tags: FileDataset) -> float:
    is_plain = str(tags.PhotometricInterpretation).startswith("MONO") and tags.BitsAllocated <= 16
    is_costly = not is_plain or dicom_frames.syntax_of(tags) in uid.JPEG2000TransferSyntaxes
    most = MAX_COSTLY_IMAGE_PIXELS if is_costly else MAX_IMAGE_PIXELS
    if tags.Rows * tags.Columns > most or max(tags.Rows, tags.Columns) > MAX_IMAGE_SIDE:
        raise PixelError(f"it has over {most / 1e6:.0f} million pixels. Shrink it")
    return float(tags.Rows * tags.Columns / most)


def _grey(
    values: _Values, tags: FileDataset, window: Window | None, changes: set[Change]
) -> _Converted:
    rescale, whole = _rescaling(values, tags)
    is_8_bit = whole == (0, 255) and tags.BitsStored == 8
    window = pixels.window_for(is_8_bit, window, changes)
    strips = list(pixels.parts(values.shape))
    ends = [
        end
        for strip in strips
        if (shown := values[strip][~_is_padding(values[strip], tags)]).size
        for end in pixels.value_span(rescale(shown))
    ]
    span = (min(ends), max(ends)) if ends else None
    if not window and (show := _own_window(tags, is_signed=not whole or whole[0] < 0)):
        changes.add("own-window")
    else:
        if not window and not whole and span and not pixels.is_unit_range(*span):
            raise PixelError(
                f"the pixels run from {span[0]:.6g} to {span[1]:.6g}. {pixels.SET_A_WINDOW}"
            )
        if not window and whole and not is_8_bit:
            changes.add("stored-bits")
        show = _linear(window or whole or (0, 1))
    levels = np.empty(values.shape, np.uint8)
    for strip in strips:
        is_padding = _is_padding(values[strip], tags)
        grey = show(rescale(np.where(is_padding, 0, values[strip])))
        grey = 255 - grey if tags.PhotometricInterpretation == "MONOCHROME1" else grey
        levels[strip] = np.where(is_padding, 0, grey)
    return levels, span if window or not is_8_bit else None


def _rescaling(
    values: _Values, tags: FileDataset
) -> tuple[Callable[[_Values], _Values], Window | None]:
    """What gives the scanner's units, and all that it can give. Floats have no such range."""
    stored = None if values.dtype.kind == "f" else _stored_range(tags)
    group = _of_first_frame(tags, "PixelValueTransformationSequence")
    if tables := group.get("ModalityLUTSequence"):
        is_signed = values.dtype.kind != "u"
        table = _Table.read(tables[0].LUTDescriptor, tables[0].LUTData, tags, is_signed)
        return table.look_up, (0, table.top)
    try:
        slope, intercept = _number(group, "RescaleSlope", 1), _number(group, "RescaleIntercept", 0)
    except ValueError:
        slope = intercept = 0
    if not slope:
        raise PixelError("its RescaleSlope or RescaleIntercept is no usable number. Correct it")

    def rescale(some: _Values) -> _Values:
        return some if (slope, intercept) == (1, 0) else some.astype(np.float64) * slope + intercept

    return rescale, stored and pixels.value_span(rescale(np.array(stored)))


def _stored_range(tags: FileDataset) -> Window:
    low = -(2 ** (tags.BitsStored - 1)) if tags.PixelRepresentation else 0
    return low, low + 2**tags.BitsStored - 1


def _own_window(tags: FileDataset, is_signed: bool) -> Callable[[_Values], Pixels] | None:
    """The file's first VOI table or else its first window. One that makes no sense is none."""
    group = _of_first_frame(tags, "FrameVOILUTSequence")
    with suppress(AttributeError, IndexError, TypeError, ValueError):
        first = group.VOILUTSequence[0]
        table = _Table.read(first.LUTDescriptor, first.LUTData, tags, is_signed)
        return lambda values: pixels.windowed(table.look_up(values), (0, table.top))
    try:
        centre, width = _number(group, "WindowCenter", math.nan), _number(group, "WindowWidth", 0)
    except ValueError:
        return None
    function = group.get("VOILUTFunction")
    if width <= 0:
        return None
    if function == "SIGMOID":
        # That is 1 / (1 + exp(-4 (x - c) / w)), in a form that cannot overflow.
        return lambda values: pixels.windowed(np.tanh(2 * (values - centre) / width), (-1, 1))
    if function == "LINEAR_EXACT" or width < 1:
        return _linear((centre - width / 2, centre + width / 2))
    if width == 1:
        return lambda values: pixels.windowed(values > centre - 0.5, (0, 1))
    return _linear((centre - width / 2, centre + width / 2 - 1))


def _linear(window: Window) -> Callable[[_Values], Pixels]:
    return lambda values: pixels.windowed(values, window)


def _is_padding(values: _Values, tags: FileDataset) -> NDArray[np.bool_]:
    """Which stored values only fill the picture up to a rectangle, as in the corners of a CT."""
    is_float = values.dtype.kind == "f"
    kind = {4: "Float", 8: "DoubleFloat"}[values.itemsize] if is_float else ""
    stated = [tags.get(f"{kind}PixelPadding{end}") for end in ("Value", "RangeLimit")]
    if not (ends := [end for end in stated if isinstance(end, int | float)]):
        return np.zeros(values.shape, bool)
    if math.isnan(ends[0]):
        return np.asarray(np.isnan(values))
    if values.dtype.kind == "i":
        ends = [_signed(int(end)) for end in ends]
    return (values >= min(ends)) & (values <= max(ends))


def _colour(
    values: _Values, colours: str, tags: FileDataset, window: Window | None, changes: set[Change]
) -> _Converted:
    whole: Window = (0, 255)
    if colours == "PALETTE COLOR" and values.ndim == 2:
        values = _from_palette(values, tags)
    elif colours in ("YBR_FULL", "YBR_FULL_422") and values.ndim == 3 and tags.BitsStored == 8:
        for strip in pixels.parts(values.shape):
            values[strip] = convert_color_space(values[strip].astype(np.uint8), "YBR_FULL", "RGB")
    elif colours == "RGB" and values.ndim == 3:
        whole = _stored_range(tags)
    else:
        raise PixelError("its kind of colour cannot be read. Export it as grey or RGB")
    is_8_bit = whole == (0, 255)
    if not (window := pixels.window_for(is_8_bit, window, changes)):
        if is_8_bit:
            return values.astype(np.uint8, copy=False), None
        changes.add("stored-bits")
    return pixels.windowed(values, window or whole), pixels.value_span(values)


def _from_palette(values: _Values, tags: FileDataset) -> Pixels:
    low, high = int(values.min()), int(values.max())
    if "SegmentedRedPaletteColorLookupTableData" in tags:
        palette = apply_color_lut(np.arange(low, high + 1), tags)[:, :3]
        shift = 8 * (palette.itemsize - 1)
    else:
        tables = [
            _Table.read(
                tags[f"{colour}PaletteColorLookupTableDescriptor"].value,
                tags[f"{colour}PaletteColorLookupTableData"].value,
                tags,
                values.dtype.kind == "i",
            )
            for colour in ("Red", "Green", "Blue")
        ]
        palette = np.stack([table.look_up(np.arange(low, high + 1)) for table in tables], axis=1)
        # Many files keep 8-bit colours in entries of 16 bits.
        shift = 8 if max(table.entries.max() for table in tables) > 255 else 0
    return np.asarray((palette >> shift).astype(np.uint8)[values.astype(np.int32) - low])


@dataclass(frozen=True)
class _Table:
    """A lookup table. Values beyond its ends get its first or its last entry."""

    entries: _Values
    first: int
    """The value that its first entry is for."""
    top: int
    """The highest entry that it could have."""

    @staticmethod
    def read(descriptor: list[int], content: Any, tags: FileDataset, is_signed: bool) -> "_Table":
        count, first, bits = descriptor[0] % 2**16 or 2**16, descriptor[1], descriptor[2]
        if isinstance(content, bytes):
            words = np.frombuffer(content, "<u2" if tags.original_encoding[1] else ">u2")
        else:
            words = np.array(content, ndmin=1).astype(np.uint16)
        is_packed = bits == 8 and len(words) < count
        entries = (words.astype("<u2").view(np.uint8) if is_packed else words)[:count]
        if len(entries) < count or not 8 <= bits <= 16:
            raise ValueError("a lookup table does not fit its descriptor")
        top = 2 ** max(bits, int(entries.max()).bit_length()) - 1
        return _Table(entries, _signed(first) if is_signed else first % 2**16, top)

    def look_up(self, values: _Values) -> _Values:
        places = np.rint(values.astype(np.float64) - self.first).clip(0, len(self.entries) - 1)
        return np.asarray(self.entries[places.astype(np.int32)])


def _of_first_frame(tags: FileDataset, keyword: str) -> Dataset:
    """Where an enhanced file keeps such tags for its first frame. Others keep them at the top."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if (frames := tags.get(groups)) and (items := frames[0].get(keyword)):
            found: Dataset = items[0]
            return found
    return tags


def _number(tags: Dataset, keyword: str, default: float) -> float:
    """A tag's first number. Raises ValueError unless that is finite."""
    value = tags.get(keyword)
    value = value[0] if isinstance(value, MultiValue) else value
    if not math.isfinite(number := float(default if value in (None, "") else value)):
        raise ValueError(f"{keyword} is not finite")
    return number


def _signed(word: int) -> int:
    """Files often state a negative 16-bit number as an unsigned one."""
    return word - 2**16 if word >= 2**15 else word
