import re
import struct
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate, get_frame

from fedgant.common.data import dicom, dicom_files, dicom_frames, pixels
from fedgant.common.data.image_files import FileDecoder
from fedgant.common.data.own import open_own
from fedgant.common.plan import ImageSpec
from support.dicoms import item, sample, save_dicom


def decoded(file, shape=(1, 4, 4), window=None):
    """The pixels, or the message."""
    spec = ImageSpec(classes=("a", "b"), shape=shape, window=window)
    images, problems = FileDecoder([file], spec).decode([file])
    return problems[0] if problems else images[0][1].pixels.astype(int)


def rows(values, dtype):
    return np.stack([np.array(values, dtype)] * 4)


def table(first, bits, *entries, dtype="<u2"):
    content = np.array(entries, dtype).tobytes()
    return [item(LUTDescriptor=("US", [len(entries), first, bits]), LUTData=("OW", content))]


CT = {"RescaleSlope": 2, "RescaleIntercept": -1000}
SOFT = {"WindowCenter": [40.5, 900], "WindowWidth": [256, 10]}
"""The first window runs from -87.5 to 167.5."""
INVERSE = {"PhotometricInterpretation": "MONOCHROME1"}
ENHANCED = {
    "SharedFunctionalGroupsSequence": [
        item(PixelValueTransformationSequence=[item(**CT)], FrameVOILUTSequence=[item(**SOFT)])
    ],
    "PerFrameFunctionalGroupsSequence": [
        item(FrameVOILUTSequence=[item(WindowCenter=28, WindowWidth=256)])
    ],
}
EXACT, SIGMOID = ({"VOILUTFunction": name} for name in ("LINEAR_EXACT", "SIGMOID"))
NARROW = {"WindowCenter": 10, "WindowWidth": 6}
GREYS = {
    "the run's window": ([0, 450, 500, 900], "u2", CT | SOFT, (-160, 350), [0, 30, 80, 255]),
    "signed": ([-2000, -100, 0, 800], "i2", {}, (-160, 350), [0, 30, 80, 255]),
    "inverse": ([0, 450, 500, 900], "u2", CT | INVERSE, (-160, 350), [255, 225, 175, 0]),
    "own window": ([0, 7, 8, 12], "u2", NARROW, None, [0, 0, 51, 255]),
    "first of two": ([0, 5, 10, 99], "u2", {"WindowCenter": [5.5, 9], "WindowWidth": [11, 2]},
                     None, [0, 128, 255, 255]),
    "own, inverse": ([0, 7, 8, 12], "u2", NARROW | INVERSE, None, [255, 255, 204, 0]),
    "exact": ([7, 9, 11, 13], "u2", NARROW | EXACT, None, [0, 85, 170, 255]),
    # 255 / (1 + e^2) is 30.4.
    "sigmoid": ([-9999, 7, 13, 9999], "i2", NARROW | SIGMOID, None, [0, 30, 225, 255]),
    "threshold": ([0, 9, 10, 11], "u2", NARROW | {"WindowWidth": 1}, None, [0, 0, 255, 255]),
    "no width": ([0, 1, 2, 3], "u2", NARROW | {"WindowWidth": 0, "BitsStored": 2}, None,
                 [0, 85, 170, 255]),
    "enhanced": ([0, 451, 500, 900], "u2", ENHANCED, None, [0, 2, 100, 255]),
    "enhanced, run's": ([0, 450, 500, 900], "u2", ENHANCED, (-160, 350), [0, 30, 80, 255]),
    "12 bits": ([0, 819, 4095, 0xF000], "u2", CT | {"BitsStored": 12}, None, [0, 51, 255, 0]),
    "12 high bits": ([0, 819 << 4, 0xFFF0, 15], "u2", {"BitsStored": 12, "HighBit": 15}, None,
                     [0, 51, 255, 0]),
    "12 signed bits": ([0x800, 0xB33, -1229, 2047], "i2", {"BitsStored": 12}, None,
                       [0, 51, 51, 255]),
    "falling": ([0, 13107, 0, 65535], "u2", {"RescaleSlope": -1}, None, [255, 204, 255, 0]),
    "8 bits": ([0, 9, 200, 255], "u1", INVERSE, (-160, 350), [255, 246, 55, 0]),
    "8 bits, rescaled": ([0, 45, 50, 90], "u1", CT | {"RescaleSlope": 20}, (-160, 350),
                         [0, 30, 80, 255]),
    "modality table": ([0, 5, 6, 99], "u2", {"ModalityLUTSequence": table(5, 16, 20, 300, 400)},
                       (0, 510), [10, 10, 150, 200]),
    "VOI table": ([0, 499, 500, 900], "u2", CT | {"VOILUTSequence": table(65534, 12, 0, 0, 819)},
                  None, [0, 0, 51, 51]),
    "packed table": ([0, 1, 2, 3], "u2", {"VOILUTSequence": table(0, 8, 9, 8, 7, 6, dtype="u1")},
                     None, [9, 8, 7, 6]),
    "padding": ([-2000, -1999, 0, 800], "i2", INVERSE | {"PixelPaddingValue": ("US", 63536)},
                (-160, 350), [0, 255, 175, 0]),
    "padding range": ([10, 900, 950, 951], "u2",
                      {"PixelPaddingValue": ("US", 950), "PixelPaddingRangeLimit": ("US", 900)},
                      (0, 255), [10, 0, 0, 255]),
    "floats": ([0, 0.2, 0.4, 1], "f4", {}, None, [0, 51, 102, 255]),
    "doubles": ([np.nan, -100, 0, 800], "f8", {"DoubleFloatPixelPaddingValue": np.nan},
                (-160, 350), [0, 30, 80, 255]),
}  # fmt: skip


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
@pytest.mark.parametrize("kind", GREYS)
def test_grey_levels_are_those_worked_out_by_hand(kind, syntax, monkeypatch):
    values, dtype, tags, window, expected = GREYS[kind]
    monkeypatch.setattr(pixels, "VALUES_AT_ONCE", 8)
    file = save_dicom("image", rows(values, dtype), syntax, **tags)
    assert decoded(file, window=window).tolist() == [[expected] * 4]


def test_a_real_ct_is_windowed_in_hounsfield_units():
    # Its pixels are 128 x 128 signed words, and its intercept is -1024.
    content = sample("CT_small.dcm").read_bytes()
    stored = np.frombuffer(content, "<i2", 128**2, content.index(b"\xe0\x7f\x10\0OW") + 12)
    found = decoded(sample("CT_small.dcm"), (1, 128, 128), (-100, 155))
    assert np.array_equal(found.ravel(), np.clip(stored - 1024 + 100, 0, 255))


@pytest.mark.parametrize(
    ("plain", "others"),
    [
        ("MR_small", "MR_small_RLE MR_small_bigendian MR_small_implicit MR_small_padded"),
        ("MR_small", "MR_small_jp2klossless MR_small_jpeg_ls_lossless"),
        ("emri_small", "emri_small_RLE emri_small_big_endian emri_small_jpeg_2k_lossless"),
        ("693_UNCR", "693_J2KR"),
        ("US1_UNCR", "US1_J2KR"),
        ("color-px", "color-pl"),
        ("OBXXXX1A", "OBXXXX1A_expb OBXXXX1A_rle_2frame"),
        ("gdcm-US-ALOKA-16", "gdcm-US-ALOKA-16_big"),
        ("SC_rgb_small_odd", "SC_rgb_small_odd_big_endian"),
    ],
)
def test_a_lossless_copy_gives_the_same_pixels(plain, others):
    expected = decoded(sample(f"{plain}.dcm"), (3, 64, 64))
    assert np.ptp(expected) > 16
    for other in others.split():
        assert np.array_equal(decoded(sample(f"{other}.dcm"), (3, 64, 64)), expected), other


# The values are those that another decoder, pylibjpeg, gives.
@pytest.mark.parametrize(("name", "values"), [("JPEG-LL", (227, 105)), ("JPGExtended", (244, 95))])
def test_lossless_and_12_bit_jpeg_keep_their_depth(name, values):
    found = decoded(sample(f"{name}.dcm"), (1, 1024, 256), (0, 255))[0]
    assert (found[420, 140], found[230, 120]) == pytest.approx(values, abs=1)


@pytest.mark.parametrize(
    "name",
    [
        *("SC_rgb", "SC_rgb_expb_16bit", "SC_rgb_rle_32bit_2frame", "SC_rgb_jpeg_gdcm"),
        *("SC_ybr_full_uncompressed", "SC_ybr_full_422_uncompressed", "SC_rgb_gdcm_KY"),
        *("SC_rgb_dcmtk_+eb+cr", "SC_rgb_dcmtk_+eb+cy+s2", "SC_rgb_jls_lossy_line"),
    ],
)
def test_colour_bars_keep_their_colours(name):
    bars = decoded(sample(f"{name}.dcm"), (3, 100, 100))[:, [5, 25, 45, 75], 50].T
    assert np.abs(bars - [(255, 0, 0), (0, 255, 0), (0, 0, 255), (64, 64, 64)]).max() <= 5


@pytest.mark.parametrize("scale", [1, 257])
def test_a_palette_gives_its_colours(scale):
    tags = {"PhotometricInterpretation": "PALETTE COLOR"}
    for colour, entries in {"Red": (255, 9), "Green": (0, 8), "Blue": (30, 7)}.items():
        content = (np.array(entries, "<u2") * scale).tobytes()
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = ("US", [2, 300, 16])
        tags[f"{colour}PaletteColorLookupTableData"] = content
    found = decoded(save_dicom("image", rows([0, 300, 301, 999], "u2"), **tags), (3, 4, 4))
    assert found[:, 0].T.tolist() == [[255, 0, 30]] * 2 + [[9, 8, 7]] * 2


def test_every_sample_file_gives_pixels_or_a_clear_message(capfd, recwarn):
    folders = (sample("CT_small.dcm").parent, sample("US1_UNCR.dcm").parent)
    # The radiographs, of several megabytes each, would take most of the time.
    files = [file for folder in folders for file in folder.glob("[!R]*") if dicom.is_dicom(file)]
    problems = {file.stem: found for file in files if isinstance(found := decoded(file), str)}
    assert len(files) - len(problems) > 110
    assert all(re.search("damaged or incomplete|without an image", p) for p in problems.values())
    # The first three are broken on purpose, and the rest are headers alone.
    assert {name for name in problems if "damaged" in problems[name]} == {
        *("MR_truncated", "JPEG2000-embedded-sequence-delimiter", "badVR", "UN_sequence"),
        *("meta_missing_tsyntax", "nested_priv_SQ", "no_meta_group_length", "priv_SQ"),
    }
    assert (capfd.readouterr().err, recwarn.list) == ("", [])


RAMP = np.arange(16).reshape(4, 4)
FRAMES = np.stack([RAMP * 16, RAMP * 0]).astype("u1")


@pytest.mark.parametrize(
    ("values", "tags", "window", "expected"),
    [
        (RAMP.astype("u2"), NARROW, None, r"each file's own window[^\n]*for all.$"),
        (RAMP.astype("u2"), NARROW, (0, 15), "^$"),
        (np.arange(4096, dtype="u2").reshape(64, 64), {"BitsStored": 12}, None, "other bits.$"),
        (RAMP.astype("u2") * 60, CT, None, "(?s)stored bits.*nearly blank.* from -1000 to 800"),
        (FRAMES, {"NumberOfFrames": 2}, None, r"only the first page or frame is used.$"),
        (FRAMES[0], {"BurnedInAnnotation": "YES"}, None, "^Warning: .* burned into the pixels"),
        (FRAMES[0], {"BurnedInAnnotation": "NO"}, None, "^$"),
    ],
    ids=range(7),
)
def test_what_may_differ_between_sites_or_is_lost_is_said(values, tags, window, expected, logged):
    save_dicom("site/a/1.dcm", values, PatientID="p", **tags)
    open_own(Path("site"), ImageSpec(classes=("a", "b"), shape=(1, 4, 4), window=window)).load()
    assert re.search(expected, "\n".join(logged))


@pytest.mark.parametrize(
    ("values", "tags", "expected"),
    [
        (RAMP.astype("u2"), {"Rows": 60_000, "Columns": 60_000}, "over 120 million pixels"),
        (RAMP.astype("f4"), {"Rows": 7_000, "Columns": 7_000}, "over 40 million pixels"),
        (RAMP.astype("u2"), {"Rows": 5, "DataSetTrailingPadding": bytes(64)}, "damaged"),
        (FRAMES, {"NumberOfFrames": 3}, "damaged"),
        (RAMP.astype("u2"), {"RescaleSlope": 0}, "RescaleSlope or RescaleIntercept is no"),
        (RAMP.astype("u2"), {"RescaleIntercept": ("LO", "1,5")}, "RescaleIntercept is no"),
        (RAMP.astype("f4"), {}, "from 0 to 15. Set data.window"),
        (np.full((4, 4), np.nan), {}, "NaN or infinity"),
        (np.zeros((4, 4, 3), "u1"), {"PhotometricInterpretation": "HSV"}, "kind of colour"),
        (None, {"SOPClassUID": uid.BasicTextSRStorage}, "without an image, such as a report"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_shown_says_why(values, tags, expected):
    assert expected in decoded(save_dicom("image", values, **tags))


def test_a_syntax_without_a_decoder_says_what_to_do(monkeypatch):
    video = save_dicom("video", FRAMES[0], uid.MPEG4HP41, PixelData=encapsulate([b"film"]))
    assert "Export it uncompressed" in decoded(video)
    monkeypatch.setattr(dicom_frames, "find_spec", lambda _: None)
    dicom_frames._decoder.cache_clear()
    assert "pip install imagecodecs" in decoded(sample("JPEG-LL.dcm"))


def test_a_deflated_file_is_not_unpacked_past_the_limit(monkeypatch):
    monkeypatch.setattr(dicom_files, "MAX_DEFLATED_DICOM_BYTES", 1 << 20)
    file = save_dicom("image", np.zeros((1024, 1024), "u1"), uid.DeflatedExplicitVRLittleEndian)
    assert "unpacks to over 1 MiB" in decoded(file)


def with_frame(name, frame):
    made = dcmread(sample(name))
    made.PixelData = encapsulate([frame])
    made.save_as(file := Path(name))
    return file


def frame_of(name):
    return get_frame(dcmread(sample(name)).PixelData, 0, number_of_frames=1)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("JPGExtended.dcm", struct.pack(">2H", 1024, 256)),
        ("MR_small_jpeg_ls_lossless.dcm", struct.pack(">2H", 64, 64)),
        ("MR_small_jp2klossless.dcm", struct.pack(">2I", 64, 64)),
    ],
    ids=range(3),
)
def test_a_frame_that_is_larger_than_its_tags_say_reaches_no_decoder(name, size, monkeypatch):
    calls = []
    for codec in ("jpeg8", "jpegls", "jpeg2k"):
        monkeypatch.setattr(f"imagecodecs.{codec}_decode", lambda *_, **__: calls.append(name))
    vast = frame_of(name).replace(size, (60_000).to_bytes(len(size) // 2) * 2, 1)
    assert "damaged" in decoded(with_frame(name, vast))
    assert not calls


@pytest.mark.parametrize("name", ["JPEG-LL.dcm", "JPGExtended.dcm", "MR_small_jp2klossless.dcm"])
def test_half_a_frame_in_a_whole_file_is_refused(name):
    half = (frame := frame_of(name))[: len(frame) // 2]
    assert "damaged" in str(decoded(with_frame(name, half)))


def test_a_jp2_box_of_no_length_is_refused_before_pydicom_goes_round_it(monkeypatch):
    calls, frame = [], frame_of(name := "GDCMJ2K_TextGBR.dcm")
    monkeypatch.setattr("pydicom.pixels.decoders.base.get_j2k_parameters", calls.append)
    assert "damaged" in decoded(with_frame(name, frame[:12] + bytes(4) + frame[16:]))
    assert not calls
