"""From a Pillow image, in any mode and bit depth, to the uint8 pixels that a run takes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fedgant.common.config.data import Window
from fedgant.common.data import pixels
from fedgant.common.data.conversion_notes import Change, Decoded
from fedgant.common.data.pixels import PixelError
from fedgant.common.limits import MAX_COSTLY_IMAGE_PIXELS, MAX_IMAGE_PIXELS
from fedgant.common.plan import ImageSpec

_Tag = ExifTags.Base
_Box = tuple[int, int, int, int]

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_COSTLY_FORMATS = ("WEBP", "AVIF", "JPEG2000")
"""Their decoders hold several copies of an image."""
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_NATIVE_BYTE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_WHITE_IS_ZERO, _SEPARATE_PLANES, _SIGNED = 0, 2, 2


def memory_share(image: Image.Image) -> float:
    """The part of the largest allowed image that this one is. Raises PixelError if it is larger."""
    needs_a_copy = image.has_transparency_data or image.mode == "CMYK" or _is_deep_colour(image)
    is_costly = needs_a_copy or image.format in _COSTLY_FORMATS
    most = MAX_COSTLY_IMAGE_PIXELS if is_costly else MAX_IMAGE_PIXELS
    # A TIFF's tile is decoded whole, even where it is larger than the image.
    tile = _tags(image).get(_Tag.TileWidth, 0), _tags(image).get(_Tag.TileLength, 0)
    width, height = map(max, image.size, tile)
    pixels.check_size(width, height, most)
    return width * height / most


def has_no_scale(image: Image.Image) -> bool:
    """Whether the image's type leaves open which value is white, as signed and 32-bit ones do."""
    return image.mode == "F" or (image.mode == "I" and image.format != "PPM") or _is_signed(image)


def guess_white(image: Image.Image) -> int:
    """For an image with no scale, the lowest usual value of white that fits its pixels."""
    low, high = _span(image)
    if image.mode == "F" and pixels.is_unit_range(low, high):
        return 1
    if low >= 0 and high <= (255 if image.mode == "F" else 65_535):
        return 255 if high <= 255 else 65_535
    raise PixelError(f"the pixels run from {low:.6g} to {high:.6g}. {pixels.SET_A_WINDOW}")


def conform(image: Image.Image, spec: ImageSpec, white: int = 1) -> Decoded:
    """Converts an image. If it has no scale, `white` is what the rest of its set has suggested."""
    changes: set[Change] = set()
    # Pillow 11 to 13 scramble a TIFF that lies on its side if they can map it by its file name.
    if _tags(image).get(_Tag.Orientation) in (5, 6, 7, 8):
        image.filename = ""  # type: ignore[attr-defined]
    if _tags(image).get(_Tag.SamplesPerPixel, 1) > len(image.getbands()):
        changes.add("fourth-channel")
    if image.mode.startswith("I") or has_no_scale(image):
        plain, span = _deep_grey(image, spec.window, white, changes)
    elif _is_deep_colour(image):
        plain, span = _deep_colour(image, spec.window, changes)
    else:
        plain, span = _eight_bit(image, spec.window, changes)
    if (turn := _turn(image, changes)) is not None:
        plain = plain.transpose(turn)
    # Negative values in an unsigned file become the highest, so its range looks full.
    is_cut_grey = "high-bits" in changes and plain.mode == "L"
    levels = np.count_nonzero(plain.histogram()) if is_cut_grey else 256
    result = Decoded(pixels.fitted(plain, spec.shape, changes), changes, span, int(levels))
    # A phone's JPEG often has a second picture, which is only a preview or a depth map.
    with suppress(Exception):
        if image.format != "MPO" and getattr(image, "is_animated", False):
            changes.add("frames")
    return result


_Converted = tuple[Image.Image, tuple[float, float] | None]


def _eight_bit(image: Image.Image, window: Window | None, changes: set[Change]) -> _Converted:
    if not (window := pixels.window_for(True, window, changes)):
        return _opaque(image, changes), None
    table = pixels.windowed(np.arange(256), window).tolist()
    plain = _opaque(image.convert("RGB") if image.mode == "YCbCr" else image, changes)
    return plain.point(table * len(plain.getbands())), _span(plain)


def _deep_grey(
    image: Image.Image,
    window: Window | None,
    white: int,
    changes: set[Change],
) -> _Converted:
    stretch, shift = _stretch_and_shift(image)
    low, high = _span(image)
    if window:
        window, top = (window[0] * stretch + shift, window[1] * stretch + shift), 0
    elif has_no_scale(image):
        top = max(white, guess_white(image))
        changes.add("guessed-scale")
    else:
        top = 4095 if _tags(image).get(_Tag.BitsPerSample) == (12,) else 65_535
        changes.add("high-bits")
    # Pillow inverts such a TIFF only if it has 8 bits or fewer.
    is_inverted = _tags(image).get(_Tag.PhotometricInterpretation) == _WHITE_IS_ZERO

    def levels(box: _Box) -> Image.Image:
        values = _values(image, box)
        if window or top == 1:
            grey = pixels.windowed(values, window or (0, 1))
        else:
            grey = (values // ((top + 1) // 256)).astype(np.uint8)
        return Image.fromarray(255 - grey if is_inverted else grey)

    return _from_strips("L", image, levels), ((low - shift) / stretch, (high - shift) / stretch)


def _deep_colour(image: Image.Image, window: Window | None, changes: set[Change]) -> _Converted:
    """Converts 16-bit colour, of which Pillow keeps only the high bytes."""
    tags = _tags(image)
    is_planar = tags.get(_Tag.PlanarConfiguration) == _SEPARATE_PLANES
    if is_planar and (window or tags.get(_Tag.Compression, 1) == 1):
        raise PixelError(
            "its 16-bit colours are stored in separate planes. Save it with the channels last"
        )
    if not window:
        changes.add("high-bits")
        low, high = _span(plain := _opaque(image, changes))
        return plain, (low * 256, high * 256 + 255)
    low_bytes, ends = _low_bytes(image), list[float]()

    def levels(box: _Box) -> Image.Image:
        high = np.asarray(image.crop(box))
        values = high[..., :3].astype(np.uint16) << 8 | np.asarray(low_bytes.crop(box))[..., :3]
        ends.extend(pixels.value_span(values))
        return Image.fromarray(np.dstack([pixels.windowed(values, window), high[..., 3:]]))

    return _opaque(_from_strips(image.mode, image, levels), changes), (min(ends), max(ends))


def _is_deep_colour(image: Image.Image) -> bool:
    """Whether the file has 16-bit colour. Once it is loaded, it counts as 8-bit."""
    if image.mode not in ("RGB", "RGBA") or not (tiles := _tiles(image)):
        return False
    if image.format == "TIFF":
        return 16 in _tags(image).get(_Tag.BitsPerSample, ())
    return image.format == "PNG" and tiles[0][3].endswith(";16B")


def _low_bytes(image: Image.Image) -> Image.Image:
    """Decodes the file again with the other byte order, in which the low bytes are the high."""

    def swapped(mode: str) -> str:
        # Grey with alpha has no such mode, but its four bytes can be read as they are.
        return "RGBA" if mode == "LA;16B" else mode[:-1] + _OTHER_BYTE_ORDER[mode[-1]]

    with Image.open(getattr(image, "filename", None) or getattr(image, "fp", "")) as again:
        is_grey = _tiles(again)[0][3] == "LA;16B"
        _change_raw_mode(again, swapped)
        again.load()
    return again.getchannel("G").convert("RGB") if is_grey else again


def _stretch_and_shift(image: Image.Image) -> tuple[float, float]:
    """What Pillow multiplies the stored values by, and then adds, so that they fill 16 bits."""
    if not (tiles := _tiles(image)):
        return 1, 0
    if image.format == "PPM" and tiles[0][0].startswith("ppm"):
        return 65_535 / int(tiles[0][3][-1]), 0
    if image.format == "JPEG2000" and (file := getattr(image, "fp", None)):
        file.seek(0)
        # The first channel's sign and bit depth, less one, are at a fixed place in the SIZ segment.
        if depth := file.read(1 << 20).partition(b"\xff\x4f\xff\x51")[2][38:39]:
            return float(2 ** (15 - (depth[0] & 0x7F))), 32_768 * (depth[0] >> 7)
    return 1, 0


def _opaque(image: Image.Image, changes: set[Change]) -> Image.Image:
    """Converts an 8-bit image to grey or plain colour, with any transparency laid over white."""
    if not image.has_transparency_data:
        if image.mode in ("L", "RGB", "YCbCr"):
            return image
        return image.convert("L" if image.mode == "1" else "RGB")

    def over_white(box: _Box) -> Image.Image:
        strip = image.crop(box).convert("RGBA")
        if np.asarray(strip.getchannel("A")).min() < 255:
            changes.add("transparency")
        return Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip)

    return _from_strips("RGB", image, over_white)


def _turn(image: Image.Image, changes: set[Change]) -> Image.Transpose | None:
    """Reads the orientation alone. Pillow's `exif_transpose` rewrites all tags, and so can fail."""
    # Loading a TIFF turns it, and removes the tag.
    image.load()
    try:
        return _UPRIGHT.get(image.getexif().get(_Tag.Orientation, 1))
    # Pillow's EXIF parser raises many kinds of error.
    except Exception:
        changes.add("orientation")
        return None


def _span(image: Image.Image) -> tuple[float, float]:
    ends = [end for box in _strips(image) for end in pixels.value_span(_values(image, box))]
    return min(ends), max(ends)


def _values(image: Image.Image, box: _Box) -> NDArray[Any]:
    """The stored values. Pillow takes all 8-bit TIFFs as unsigned, and all 32-bit as signed."""
    values = np.asarray(image.crop(box))
    if image.mode == "L" and _is_signed(image):
        return values.view(np.int8)
    is_unsigned = image.mode == "I" and image.format == "TIFF" and not _is_signed(image)
    return values.view(np.uint32) if is_unsigned else values


def _is_signed(image: Image.Image) -> bool:
    return _SIGNED in _tags(image).get(_Tag.SampleFormat, ())


def _load(image: Image.Image) -> None:
    # libtiff gives native bytes, but Pillow reads these types in the file's order all the same.
    if (tiles := _tiles(image)) and tiles[0][0] == "libtiff":
        _change_raw_mode(image, lambda mode: _NATIVE_BYTE_ORDER.get(mode, mode))
    image.load()


def _change_raw_mode(image: Image.Image, change: Callable[[str], str]) -> None:
    """Changes how Pillow is going to take the bytes of a file's pixels."""
    for number, tile in enumerate(tiles := _tiles(image)):
        *place, given = tile
        changed = change(given) if isinstance(given, str) else (change(given[0]), *given[1:])
        tiles[number] = getattr(tile, "_make", tuple)([*place, changed])


def _from_strips(
    mode: str, image: Image.Image, convert: Callable[[_Box], Image.Image]
) -> Image.Image:
    """Converts an image a strip at a time, so that the steps make no whole copies."""
    # Loading a TIFF turns it, which may change its size.
    boxes = list(_strips(image))
    result = Image.new(mode, image.size)
    for box in boxes:
        result.paste(convert(box), box)
    return result


def _strips(image: Image.Image) -> Iterator[_Box]:
    _load(image)
    rows = max(1, pixels.VALUES_AT_ONCE // 4 // image.width)
    for top in range(0, image.height, rows):
        yield 0, top, image.width, min(top + rows, image.height)


def _tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _tiles(image: Image.Image) -> Any:
    """How Pillow is going to decode the file. It is empty once that is done."""
    return getattr(image, "tile", None)
