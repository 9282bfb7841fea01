import io
import re
import struct
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from fedgant.common.config.loader import load_settings
from fedgant.common.data import image_files, pictures, pixels
from fedgant.common.data.own import open_own
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.datasets import pictures as demo_pictures

GREY = demo_pictures("bag", 1)[0]
COLOUR = demo_pictures("sneaker", 3).transpose(1, 2, 0)
TWELVE_BITS, CT = (0, 255 * 16), (-1000, 255 * 8 - 1000)


def spec(window=None, shape=(3, 28, 28)):
    return ImageSpec(classes=("a", "b"), shape=shape, window=window)


def opened(*files, **options):
    Path("site/a").mkdir(parents=True, exist_ok=True)
    for number, content in enumerate(files):
        Path(f"site/a/{number}.tif").write_bytes(content)
    return open_own(Path("site"), spec(**options))


def decoded(*files, **options):
    return opened(*files, **options).load().x.numpy().transpose(0, 2, 3, 1)


def saved(values, kind, **options):
    Image.fromarray(values).save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def png(values, colour_type, size=(28, 28)):
    """With 16 bits a channel, which Pillow writes only for grey."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", *size, 16, colour_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(values, dtype, is_compressed=False, tags=None):
    """In any type and byte order."""
    order, values = dtype[0], values.astype(dtype)
    content = zlib.compress(values.tobytes()) if is_compressed else values.tobytes()
    channels = values.size // 28**2
    entries = {256: 28, 257: 28, 258: 8 * values.itemsize, 259: 8 if is_compressed else 1}
    entries |= {262: 1 if channels == 1 else 2, 273: 256, 277: channels, 279: len(content)}
    entries |= {339: " uif".index(values.dtype.kind), **(tags or {})}
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(entries))
    for tag, value in sorted(entries.items()):
        start += struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0)
    return start.ljust(256, b"\0") + content


def jpeg_2000_of_12_bits(values):
    # Unsigned values are stored less half their range, so only the stated type needs changing.
    is_signed = values.min() < 0
    shifted = values + (32768 if is_signed else 32768 - 2048)
    content = bytearray(saved(shifted.astype(np.uint16), "JPEG2000"))
    content[content.index(b"\xff\x4f\xff\x51") + 42] = 11 + 128 * is_signed
    return bytes(content)


DEEP, DEEP_COLOUR, HOUNSFIELD = GREY * np.uint16(16), COLOUR * np.uint16(16), GREY * 8.0 - 1000
OPAQUE = np.full((28, 28), 65_535)
FILES = {
    "png": (saved(DEEP, "png"), TWELVE_BITS, GREY),
    "png with alpha": (png(np.dstack([DEEP, OPAQUE]), 4), TWELVE_BITS, GREY),
    "colour png": (png(DEEP_COLOUR, 2), TWELVE_BITS, COLOUR),
    "colour png with alpha": (png(np.dstack([DEEP_COLOUR, OPAQUE]), 6), TWELVE_BITS, COLOUR),
    "colour tiff": (tiff(DEEP_COLOUR, "<u2"), TWELVE_BITS, COLOUR),
    "compressed colour tiff": (tiff(DEEP_COLOUR, ">u2", True), TWELVE_BITS, COLOUR),
    "pgm": (b"P5 28 28 4095\n" + DEEP.astype(">u2").tobytes(), TWELVE_BITS, GREY),
    "jpeg 2000": (jpeg_2000_of_12_bits(DEEP), TWELVE_BITS, GREY),
    "signed jpeg 2000": (jpeg_2000_of_12_bits(HOUNSFIELD), CT, GREY),
    "white is zero": (tiff(4080 - DEEP, "<u2", tags={262: 0}), TWELVE_BITS, GREY),
    "signed": (tiff(HOUNSFIELD, "<i2"), CT, GREY),
    "signed, compressed, big-endian": (tiff(HOUNSFIELD, ">i2", True), CT, GREY),
    "floats, compressed, big-endian": (tiff(HOUNSFIELD, ">f4", True), CT, GREY),
    "signed bytes": (tiff(GREY - 128.0, "<i1"), (-128, 127), GREY),
    "unsigned 32 bits": (tiff(GREY * 2.0**24, "<u4"), (0, 255 << 24), GREY),
    "8 bits beside deeper ones": (saved(GREY, "png"), CT, GREY),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_window_gives_back_the_8_bit_picture(kind, monkeypatch):
    content, window, expected = FILES[kind]
    monkeypatch.setattr(pixels, "VALUES_AT_ONCE", 600)
    assert (decoded(content, window=window)[0] == np.atleast_3d(expected)).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_a_window_maps_values_alike_in_every_form_of_data(dtype, monkeypatch):
    monkeypatch.setattr(pixels, "VALUES_AT_ONCE", 50)
    values = np.tile(np.array([0, 100, 101, 120, 150, 151, 255], dtype), (28, 4))
    opened(saved(values, "tiff"))
    np.savez("site.npz", x=[values], y=[0])
    for data in (Path("site"), Path("site.npz"), [(values, 0)], [(Image.fromarray(values), 0)]):
        row = open_own(data, spec((100, 151))).load().x[0, 0, 0, :7]
        assert row.tolist() == [0, 0, 5, 100, 250, 255, 255]


@pytest.mark.parametrize("window", ["[400, 40]", "4095", "[0, .inf]", "[1, 2, 3]"])
def test_a_window_is_two_rising_numbers(window):
    with pytest.raises(InputError, match=r"data\.window"):
        load_settings(None, [f"data.window={window}"])


@pytest.mark.parametrize(("dtype", "bright", "dim"), [("<i4", 256, 0), ("<f4", 1, 1)])
def test_32_bit_files_share_one_scale_even_across_shards(dtype, bright, dim):
    darkest = np.full((28, 28), 200 if dtype == "<i4" else 1)
    source = opened(tiff(GREY * float(bright), dtype), tiff(darkest, dtype))
    assert source.select(np.array([1])).load().x.unique().tolist() == [dim]
    assert np.array_equal(source.load().x[0, 0], GREY)


def test_a_tiff_that_states_12_bits_needs_no_window():
    bits = np.unpackbits(DEEP.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]
    content = tiff(DEEP, "<u2", tags={258: 12})[:256] + np.packbits(bits).tobytes()
    assert np.array_equal(decoded(content)[0, ..., 0], GREY)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (saved(DEEP, "png"), {}, "comes out dark .* such as .0, 4095. for 12-bit"),
        (saved(DEEP * 4, "png"), {}, "comes out dark .* 14-bit"),
        (png(DEEP_COLOUR, 2), {}, "comes out dark .* 12-bit"),
        (saved(DEEP + 32_000, "png"), {}, "nearly blank.* such as .32000, 36080."),
        (saved(DEEP, "png"), {"window": (-999, -1)}, "nearly blank.* run from 0 to 4080"),
        (saved(HOUNSFIELD.astype(np.int16).view(np.uint16), "png"), {}, "at most 9 of 256"),
        (saved(DEEP, "png"), {"window": (100, 110)}, "^$"),
        (saved(GREY // 20, "png"), {}, "blank or nearly so"),
        (saved(np.pad(np.uint8([[255] * 3]), ((14, 13), (0, 25))), "png"), {}, "blank or nearly"),
        (saved(np.dstack([GREY, 0 * GREY]), "png"), {}, "(?s)laid over white.*blank"),
        (saved(DEEP * 16, "png"), {}, "only the high 8 bits[^\n]*$"),
        (saved(GREY, "tiff", save_all=True, append_images=[Image.new("L", (9, 9))]), {}, "first"),
        (tiff(np.dstack([COLOUR, GREY]), "<u1", tags={338: 0}), {}, "after the third"),
        (saved(COLOUR, "png"), {"shape": (1, 28, 28)}, "the colour is dropped"),
        (saved(GREY[:20], "png"), {}, "cropped away"),
        (saved(GREY, "png", exif=b"Exif\0\0nonsense"), {}, "EXIF data cannot be read"),
        (saved(np.dstack([GREY] * 3 + [GREY | 255]), "png"), {"shape": (1, 28, 28)}, "^$"),
    ],
    ids=range(17),
)
def test_what_is_dropped_or_left_blank_is_said(content, options, expected, logged):
    decoded(content, **options)
    assert re.search(expected, "\n".join(logged))


def test_arrays_get_the_same_notes(logged):
    values = np.zeros((28, 28, 4), np.uint8)
    np.savez("site.npz", x=[values], y=["a"])
    for data in (Path("site.npz"), [(values, "a")]):
        open_own(data, spec()).load()
    assert [("third" in line, "blank" in line) for line in logged] == [(1, 0), (0, 1)] * 2


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["jpeg", "tiff"])
def test_every_orientation_is_turned_as_pillow_turns_it(kind, orientation):
    (exif := Image.Exif())[274] = orientation
    content = saved(GREY[:20], kind, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert np.array_equal(decoded(content, shape=(1, *upright.shape))[0, ..., 0], upright)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "CMYK", "YCbCr"])
@pytest.mark.parametrize(("channels", "target"), [(1, "L"), (3, "RGB")])
def test_an_8_bit_image_keeps_the_pixels_that_a_run_began_with(mode, channels, target):
    image = Image.fromarray(COLOUR).convert(mode)
    expected = np.atleast_3d(ImageOps.fit(image.convert(target), (20, 16)))
    found = open_own([(image, 0)], spec(shape=(channels, 16, 20))).load().x[0]
    assert np.array_equal(found.permute(1, 2, 0), expected)


def test_an_odd_exif_tag_does_not_keep_a_photo_from_turning_upright():
    # The orientation, and a resolution that is text where a fraction belongs.
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II" + struct.pack("<HIH", 42, 8, 2) + tags + bytes(4)
    content = saved(np.rot90(COLOUR), "png", exif=exif)
    assert np.array_equal(decoded(content)[0], COLOUR)
    dataset = [(Image.open(io.BytesIO(content)), 0)]
    assert np.array_equal(open_own(dataset, spec()).load().x[0], COLOUR.transpose(2, 0, 1))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "colour_type"), [((13_304, 13_304), 0), ((7000, 7000), 6), ((1, 70_000), 0)]
)
def test_a_huge_image_is_refused_by_its_header(size, colour_type):
    content = png(DEEP, colour_type, size)
    with pytest.raises(InputError, match="pixels are too many"):
        decoded(content)
    with pytest.raises(InputError, match="pixels are too many"):
        open_own([(Image.open(io.BytesIO(content)), 0)], spec())


def test_large_images_are_not_decoded_side_by_side(monkeypatch):
    both, conform = threading.Barrier(2), pictures.conform

    def meeting(*arguments):
        with pytest.raises(threading.BrokenBarrierError):
            both.wait(0.3)
        return conform(*arguments)

    monkeypatch.setattr(image_files, "usable_cores", lambda: 2)
    monkeypatch.setattr(pictures, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(pictures, "conform", meeting)
    assert len(decoded(*[saved(GREY, "png")] * 2)) == 2


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (tiff(HOUNSFIELD, "<i2"), "from -1000 to 1040. Set data.window"),
        (tiff(GREY, "<f8"), "such as 64-bit"),
        (tiff(DEEP_COLOUR, "<u2", tags={284: 2}), "separate planes"),
        (tiff(GREY, "<u1", True, {322: 40_000, 323: 40_000}), "pixels are too many"),
    ],
    ids=range(4),
)
def test_files_that_cannot_be_converted_are_explained(content, expected):
    with pytest.raises(InputError, match=expected):
        decoded(content)
