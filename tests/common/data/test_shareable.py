"""Which images a --shareable stands for, and how a batch is drawn from them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fedgant.common.data.images import Images
from fedgant.common.data.own import open_own
from fedgant.common.data.sample_batch import beside_batch, spared
from fedgant.common.data.shareable import Matcher
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.clinics import clinic_arrays, write_clinic, write_clinic_table
from support.datasets import pictures, write_folder

SPEC = ImageSpec(classes=("bag", "trouser"), shape=(1, 28, 28))


def rows(data, given, held_out=()):
    source = open_own(Path(data), SPEC)
    whole, is_trained_on = source.load(), ~np.isin(np.arange(len(source)), held_out)
    parts = whole.part(is_trained_on), whole.part(~is_trained_on) if held_out else None
    is_listed = Matcher(Path(data), source, is_trained_on, *parts, SPEC).match(Path(given))
    return np.flatnonzero(is_trained_on)[is_listed].tolist()


def listed(text, encoding="utf-8", name="consent.csv"):
    Path("lists").mkdir(exist_ok=True)
    Path("lists", name).write_bytes(text.encode(encoding))
    return Path("lists", name)


@pytest.fixture
def north():
    """Rows 0 to 5 are bag/000.png to 005.png, and rows 6 to 8 trouser/000.png to 002.png."""
    return write_folder("north", bag=6, trouser=3)


@pytest.fixture
def clinic():
    """Patient secret-0-N has the rows, and the files, 3N to 3N + 2."""
    return write_clinic_table("clinic.csv", common=4, rare=2)


def test_copies_and_links_match_whatever_their_names_and_format(north, logged):
    Path("ok/deep").mkdir(parents=True)
    shutil.copy(north / "bag/001.png", "ok/renamed.png")
    Path("ok/deep/link.png").symlink_to((north / "trouser/002.png").absolute())
    Image.open(north / "bag/004.png").save("ok/other-format.bmp")
    Image.fromarray(pictures("sneaker", 1)[0]).save("ok/003.png")
    assert rows(north, "ok") == [1, 4, 8]
    assert "1 entry of --shareable ok matches no image of north: ok/003.png" in logged[-1]
    assert rows(north, "ok/renamed.png") == [1]
    np.savez("ok.npz", x=pictures("bag", 2, skip=2))
    assert rows(north, "ok.npz") == [2, 3]
    assert rows(north, listed("../ok/renamed.png,bag\n../north/bag/005.png,bag")) == [1, 5]
    assert rows(write_clinic("clinic.npz"), "ok") == [1, 4, 74]


def test_a_copy_that_is_scaled_otherwise_alone_matches_by_its_bytes():
    Path("deep/bag").mkdir(parents=True)
    Path("deep/trouser").mkdir()
    for name, factor in (("bag/dim", 4), ("trouser/bright", 250)):
        Image.fromarray(pictures("bag", 1)[0].astype(np.uint16) * factor).save(f"deep/{name}.png")
    assert rows("deep", shutil.copy("deep/bag/dim.png", "copy.png")) == [0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("bag/001.png\n\n004.png\ntrouser/002.png\n", "utf-8"),
        ("BAG\\001.PNG\r\n004\r\nnorth\\trouser\\002.png\r\n", "utf-16"),
        ('"D:\\Röntgen\\north\\bag\\001.png"\r\n4\r\ntrouser/002\r\n', "cp1252"),
        ("sep=;\nSigned;\nLabel;File name\n0;bag/001.png\n0;004.png\n1;trouser/2\n", "utf-8-sig"),
        ("bag/001.png\tbag\n004.png\tBag\ntrouser/002.png\ttrouser\n", "utf-16"),
        ("file,Consent\nbag/001.png,Yes\n003.png,no\n4,1\n005.png,\ntrouser/002.png,TRUE", "utf-8"),
        ("scan,consent\nbag/001.png,1\n003.png,0\n004.png,1\ntrouser/002.png,1", "utf-8"),
        ("file,consent\nbag/001.png,y\n3,y\n004.png,y\ntrouser/002.png,y\n003,n", "utf-8"),
    ],
)
def test_file_names_as_people_save_them(north, text, encoding, logged):
    assert rows(north, listed(text, encoding)) == [1, 4, 8]
    assert logged == []


def test_a_name_that_fits_two_files_or_another_folder_shares_none(north, logged):
    text = "001.png\nsouth/bag/002.png\nsneaker/003.png\n005.png\nimage_1"
    assert rows(north, listed(text, name="names.txt")) == [5]
    assert "line 1 could mean several files" in logged[0]
    assert "3 entries" in logged[1]
    assert "line 2, line 3 and line 5" in logged[1]


def test_patient_ids_are_matched_and_never_shown(clinic, logged):
    assert rows(clinic, listed("SECRET-0-1\nsecret-0-5\nsecret-9-9")) == [3, 4, 5, 15, 16, 17]
    assert "line 3" in logged[-1]
    assert "secret" not in " ".join(logged)
    # The age is also a file's name.
    assert rows(clinic, listed("age,Patient ID,consent\n17,secret-0-0,yes")) == [0, 1, 2]
    assert rows(write_clinic("clinic.npz"), listed("secret-0-2")) == [6, 7, 8]


def test_a_number_that_is_both_a_file_and_a_patient_needs_a_heading(clinic):
    clinic.write_text(clinic.read_text().replace("secret-0-", "00"))
    with pytest.raises(InputError, match="both a file's name and a patient's id"):
        rows(clinic, listed("1"))
    assert rows(clinic, listed("patient\n1")) == [3, 4, 5]
    assert rows(clinic, listed("file\n1")) == [1]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "names no training image"),
        ("nobody", "names no training image.*list of patient ids"),
        ("secret-0-0", "All that it names are held out"),
        ("secret-0-1,44\nsecret-0-2,51", "several columns"),
        ("patient,consent withdrawn\nsecret-0-1,yes", "may say who has not consented"),
        ("patient;Einwilligung\nsecret-0-1;ja\nsecret-0-2;nein", "may say who has not consented"),
        ("patient,signed\nsecret-0-1,1\nsecret-0-2,0", "`signed` may say"),
        ("patient,status\nsecret-0-1,active\nsecret-0-2,gone", "`status` may say"),
        ("patient,code\nsecret-0-1,1\nsecret-0-2,2", "`code` may say"),
        ("patient,consent,revoked\nsecret-0-1,yes,yes", "`revoked` may say"),
        ("patient,consent,note\nsecret-0-1,yes,Withdrawn in May", "`note` may say"),
        ("clinic/4.png,yes\nclinic/5.png,no", "column 2 may say"),
        ("patient,consent\nsecret-0-1,pending", "neither yes nor no in line 2"),
        ("patient\n1.23457E+11", "has rounded the id in line 2"),
        ("\0\1", "not text"),
    ],
)
def test_a_list_that_is_unclear_or_names_nothing_is_refused(clinic, text, problem):
    with pytest.raises(InputError, match=problem):
        rows(clinic, listed(text), held_out=[0, 1, 2])


def test_the_audition_keeps_most_of_a_rare_class_and_gains_nothing_from_a_small_batch():
    arrays = clinic_arrays(common=24, rare=6)
    y, groups = (arrays["y"] == "trouser").astype(np.int64), np.arange(90) // 3
    data = Images.of(arrays["x"][:, None], y, groups)
    candidates = spared(data, (y == 1) | (groups == 0))
    assert data.y[candidates].bincount().tolist() == [3, 6]

    assert spared(data.select(torch.arange(75)), groups[:75] >= 23).tolist() == [69, 70, 71]
    assert spared(data.select(torch.arange(75)), groups[:75] == 24).tolist() == [72, 73, 74]

    rest = beside_batch(data, candidates, count=11, seed=0)
    assert not torch.isin(data.groups[rest], data.groups[candidates]).any()
    assert data.y[rest].bincount().tolist() == [67, 12]
