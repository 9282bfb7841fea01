import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fedgant.common.data.own import infer_classes, open_own
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.datasets import pictures, write_folder
from support.logs import collecting

SPEC = ImageSpec(classes=("bag", "sneaker", "trouser"), shape=(1, 28, 28))
SITE = Path("site")
GREY = pictures("bag", 1)[0]
COLOUR = pictures("sneaker", 3).transpose(1, 2, 0)


def loaded(spec=SPEC):
    return open_own(SITE, spec).load()


def decoded(image, name, shape=(3, 28, 28), **options):
    shutil.rmtree(SITE, ignore_errors=True)
    (SITE / "bag").mkdir(parents=True)
    image.save(SITE / "bag" / name, **options)
    return loaded(SPEC.model_copy(update={"shape": shape})).x[0].numpy()


def in_16_bits(mode, order):
    return Image.frombytes(mode, (28, 28), (GREY.astype(int) * 257).astype(order).tobytes())


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 16, 20)])
@pytest.mark.parametrize(
    ("clean", "messy", "name"),
    [
        (GREY, Image.fromarray(GREY).convert("RGB"), "a.BMP"),
        (GREY, Image.fromarray(GREY).convert("P"), "a.gif"),
        (GREY, Image.fromarray(GREY).convert("LA"), "a.png"),
        (GREY, in_16_bits("I;16", "<u2"), "a.png"),
        (GREY, in_16_bits("I;16B", ">u2"), "a.tif"),
        (GREY, in_16_bits("I;16", "<u2").convert("I"), "a.tif"),
        (GREY, in_16_bits("I;16", "<u2").convert("I"), "a.pgm"),
        (GREY, Image.fromarray(GREY).convert("I"), "a.tif"),
        (GREY // 4, Image.fromarray(GREY // 4 + np.float32(0.25)), "a.tif"),
        (GREY, Image.fromarray(GREY.astype(np.float32) / 255), "a.tiff"),
        ((GREY > 99) * np.uint8(255), Image.fromarray(GREY > 99), "a.png"),
        (COLOUR, Image.fromarray(COLOUR).convert("RGBA"), "a.PNG"),
        (COLOUR, Image.fromarray(COLOUR).convert("CMYK"), "a.tif"),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_colour_mode_gives_the_clean_images_pixels(clean, messy, name, shape):
    expected = decoded(Image.fromarray(clean), "a.png", shape)
    assert np.array_equal(decoded(messy, name, shape), expected)


@pytest.mark.parametrize(
    ("image", "options", "level"),
    [
        (Image.new("RGBA", (9, 9), (10, 20, 30, 0)), {}, 255),
        (Image.new("LA", (9, 9), (0, 51)), {}, 204),
        (Image.new("L", (9, 9), 7).convert("P"), {"transparency": 7}, 255),
    ],
)
def test_transparency_shows_a_white_page(image, options, level):
    assert np.unique(decoded(image, "a.png", **options)).tolist() == [level]


@pytest.mark.parametrize(("name", "mode"), [("a.jfif", "RGB"), ("a.JPG", "CMYK")])
def test_jpegs_keep_their_colours(name, mode):
    pixels = decoded(Image.new("RGB", (100, 60), (200, 100, 0)).convert(mode), name)
    assert pixels.mean((1, 2)) == pytest.approx([200, 100, 0], abs=2)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_exif_rotation_is_undone(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    on_its_side = Image.fromarray(np.rot90(COLOUR[:20]))
    pixels = decoded(on_its_side, name, (3, 20, 28), exif=exif, lossless=True)
    assert np.array_equal(pixels, COLOUR[:20].transpose(2, 0, 1))


def test_a_messy_folder_loads_as_a_clean_one():
    spec = SPEC.model_copy(update={"classes": ("bag", "caf\u00e9", "trouser", "hat", "cap")})
    write_folder(SITE, bag=3, sneaker=2, trouser=2)
    (SITE / "sneaker").rename(SITE / "caf\u00e9")
    clean = loaded(spec)
    for litter in (
        *(".DS_Store", "bag/._000.png", "bag/Thumbs.db", "bag/desktop.ini", "hat/.keep"),
        *(".ipynb_checkpoints/a.png", "bag/@eaDir/000.png/SYNOPHOTO_THUMB_M.jpg"),
        *("$RECYCLE.BIN/a.png", "__pycache__/a.pyc", "__MACOSX/bag/a.png"),
    ):
        (SITE / litter).parent.mkdir(parents=True, exist_ok=True)
        (SITE / litter).write_bytes(b"not an image")
    (SITE / "bag/2024/may").mkdir(parents=True)
    (SITE / "bag/002.png").rename(SITE / "bag/2024/may/002.PNG")
    for link, target in [("bag/2024/up", ".."), ("bag/top", ".."), ("here", ".")]:
        (SITE / link).symlink_to(target)
    (SITE / "caf\u00e9").rename(SITE / "cafe\u0301")
    (SITE / "trouser").rename(SITE / "Trouser")
    with collecting([]) as logged:
        messy = loaded(spec)
    assert logged == []
    assert torch.equal(messy.x, clean.x)
    assert messy.y.tolist() == [0, 0, 0, 1, 1, 2, 2]


def test_what_is_left_out_is_named(logged):
    write_folder(SITE, bag=2)
    for name in ("cover.png", "bag/000.CR2", "bag/scan"):
        shutil.copy(SITE / "bag/000.png", SITE / name)
    assert len(loaded()) == 2
    assert "in no class folder: cover.png" in logged[0]
    assert "bag/000.CR2 and bag/scan" in logged[1]


def test_a_folder_that_could_be_either_of_two_classes_is_refused():
    write_folder(SITE, bag=1)
    with pytest.raises(InputError, match="not classes of this run: 'bag'"):
        loaded(SPEC.model_copy(update={"classes": ("Bag", "BAG")}))


def test_all_problems_are_named_at_once(monkeypatch):
    write_folder(SITE, bag=3, trouser=1)
    (SITE / "trouser").rename(SITE / "Hats")
    (SITE / "bag/000.png").write_bytes(b"")
    (SITE / "bag/001.png").write_bytes((SITE / "bag/001.png").read_bytes()[:200])
    (SITE / "bag/IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (SITE / "bag/gone.png").symlink_to("nowhere")
    Image.new("1", (900, 900)).save(SITE / "bag/huge.png")
    Image.fromarray(GREY.astype(np.float32) - 99).save(SITE / "bag/signed.tif")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    with pytest.raises(InputError, match="has 7 problems") as caught:
        loaded()
    for words in (
        *("'Hats'", "000.png: it is empty", "001.png: image file is truncated", "IMG_1.HEIC"),
        *("gone.png: No such file", "huge.png: it has over", "signed.tif: the pixels run from -99"),
    ):
        assert words in str(caught.value)


def test_a_folder_of_splits_or_of_no_classes_is_explained():
    SITE.mkdir()
    with pytest.raises(InputError, match="no images in class folders"):
        loaded()
    for split in ("test", "train"):
        write_folder(SITE / split, bag=1, trouser=1)
    for attempt in (loaded, lambda: infer_classes([SITE])):
        with pytest.raises(InputError, match=r"holds test/ and train/.* Give site/train"):
            attempt()


def test_train_may_be_a_class():
    write_folder(SITE, bag=1, trouser=1)
    (SITE / "train").mkdir()
    (SITE / "trouser").rename(SITE / "train/steam")
    assert infer_classes([SITE]) == ("bag", "train")


def test_a_garbled_folder_name_cannot_become_a_class():
    write_folder(SITE, bag=1, trouser=1)
    (SITE / "bag").rename(SITE / os.fsdecode("caf\u00e9".encode("cp437")))
    with pytest.raises(InputError, match="not readable text"):
        infer_classes([SITE])


def lay_out(*files):
    for file in files:
        (SITE / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(GREY).save(SITE / file, "png")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("train/bag.1.png test1/1.png", "parts of a data set and not classes. Give a .csv"),
        ("train/1.png valid/1.png train/_classes.csv", "such as site/train/_classes.csv"),
        ("Training/bag/1.png Training/hat/1.png Testing/1.png", "Give site/Training."),
        ("seg_train/all/bag/1.png seg_train/all/hat/1.png seg_test/1.png", "site/seg_train/all."),
        ("train_images/1.png test_images/1.png train.csv", "such as site/train.csv"),
        ("set/train/bag/1.png set/train/hat/1.png set/test/bag/1.png", "Give site/set/train."),
        ("images/1.png masks/1.png", "how a data set is packed"),
        ("Images/bag/1.png Images/hat/1.png previews/1.png", "Give site/Images."),
        ("ham_images_part_1/1.png ham_images_part_2/2.png meta.csv", "such as site/meta.csv"),
    ],
)
def test_a_downloads_layout_is_not_taken_for_its_classes(files, expected):
    lay_out(*files.split())
    for attempt in (loaded, lambda: infer_classes([SITE])):
        with pytest.raises(InputError, match=expected):
            attempt()


@pytest.mark.parametrize(
    "names", ["bullet_train test_tube", "mask no_mask", "cat_images dog_images", "grade1 grade2"]
)
def test_classes_that_only_sound_like_a_layout_are_classes(names, logged):
    lay_out(*(f"{name}/{year}/1.png" for name in names.split() for year in (2024, 2025)))
    assert infer_classes([SITE]) == tuple(names.split())
    assert logged == []


def test_classes_that_may_be_one_level_down_are_pointed_out(logged):
    lay_out(*(f"{kind}/{name}/1.png" for kind in ("colour", "grey") for name in ("bag", "trouser")))
    infer_classes([SITE])
    assert "all their images are in bag/ and trouser/" in logged[0]
    with pytest.raises(InputError, match="To use the class folders in site/colour"):
        loaded()


def test_masks_and_test_folders_within_a_class_are_not_trained_on(logged):
    lay_out("bag/images/1.png", "bag/masks/1.png", "sneaker/1.png", "sneaker/1_mask.png")
    lay_out("trouser/train/1.png", "trouser/test/2.png")
    used = [str(file.relative_to(SITE)) for file in open_own(SITE, SPEC).files]
    assert used == ["bag/images/1.png", "sneaker/1.png", "trouser/train/1.png"]
    assert "another split: trouser/test/2.png" in logged[0]
    assert "masks of other images: bag/masks/1.png and sneaker/1_mask.png" in logged[1]
    assert open_own(SITE, SPEC, "test").files[-1] == SITE / "trouser/test/2.png"


def test_a_class_with_only_one_split_stays_out_of_the_other():
    lay_out("bag/train/1.png", "sneaker/test/1.png", "trouser/train/1.png", "trouser/test/2.png")
    assert open_own(SITE, SPEC).labels.tolist() == [0, 2]
    assert open_own(SITE, SPEC, "test").labels.tolist() == [1, 2]
    assert infer_classes([SITE]) == SPEC.classes


def test_a_folder_that_links_reach_by_many_ways_is_read_once():
    lay_out("bag/a/b/c/1.png")
    for folder, inner in [("bag", "a"), ("bag/a", "b"), ("bag/a/b", "c")]:
        (SITE / folder / "again").symlink_to(inner)
    assert len(loaded()) == 1
