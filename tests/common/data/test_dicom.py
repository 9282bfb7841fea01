import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedgant.common.data.dicom import patients_of
from fedgant.common.data.folders import pictures_below
from fedgant.common.data.own import infer_classes, open_own
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.dicoms import sample, save_dicom

RAMP = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
SPEC = ImageSpec(classes=("ill", "well"), shape=(1, 8, 8))


def together(names):
    """For each name, the first place at which it stands, or None for a blank."""
    return [names.index(name) if name else None for name in names]


def test_the_patient_is_read_from_dicom_files_alone(tmp_path):
    (tmp_path / "notes").write_text("not DICOM")
    (tmp_path / "cut.dcm").write_bytes(sample("CT_small.dcm").read_bytes()[:141])
    names = ("CT_small.dcm", "MR_small_bigendian.dcm", "MR_small_implicit.dcm")
    others = [tmp_path / name for name in ("notes", "cut.dcm", "missing.dcm", "a.png", ".")]
    assert patients_of([*map(sample, names), *others]) == ["1CT1", "4MR1", "4MR1", *[""] * 5]


@pytest.mark.parametrize(
    ("ids", "names", "studies", "groups", "warning"),
    [
        ("a|a |b|b", "|||", "1|2|3|4", [0, 0, 2, 2], None),
        ("c7|c7|c7|c7", "p|q|p|r", "1|2|3|4", [0, 1, 0, 3], None),
        ("c7|c7|c7|c7", "p|p|p|p", "1|1|2|3", [0, 0, 2, 3], "4 DICOM files"),
        ("|||", "|||", "1|1|2|3", [0, 0, 2, 3], "of one study, are kept together"),
        ("a|b||", "p|q|p|p", "1|2|3|4", [0, 1, 2, 2], "2 DICOM files"),
        ("a|ANON|ANON|N/A", "|No^Name|No^Name|", "1|2|3|3", [0, 1, 2, 2], "3 DICOM files"),
        ("c7|c7|c7|c7", "|||", "1|1|1|1", [None] * 4, "a patient of its own"),
    ],
)
def test_an_id_that_tells_no_patients_apart_gives_way_to_the_name_or_the_study(
    tmp_path, logged, ids, names, studies, groups, warning
):
    rows = zip(ids.split("|"), names.split("|"), studies.split("|"), strict=True)
    files = [
        save_dicom(tmp_path / f"{n}", RAMP, PatientID=one, PatientName=name, StudyInstanceUID=study)
        for n, (one, name, study) in enumerate(rows)
    ]
    assert together(patients_of(files)) == groups
    assert [warning in line for line in logged] == [True] * bool(warning)


def test_a_folder_is_read_as_an_archive_exports_it(logged):
    names = ["a.dcm", "b.DCM", "c.dicom", "d.IMA", "p1/st1/se1/IM000001", "p2/1.2.840.113619.2.55"]
    for number, name in enumerate(names):
        save_dicom(f"site/ill/{name}", RAMP + number, PatientID=f"p{number // 2}")
    save_dicom("site/well/IM1", RAMP + 6, PatientID="p0", SOPClassUID="1.2.3.4.5")
    old = save_dicom("site/well/IM2", RAMP + 7, PatientID="p3")
    old.write_bytes(old.read_bytes()[132:])
    others = ["DICOMDIR", "test-SR.dcm", "rtstruct.dcm", "rtdose.dcm", "liver_1frame.dcm"]
    for name in others:
        shutil.copy(sample(name), "site/well")
    save_dicom("site/private/SR1", SOPClassUID="1.2.3.4.5")

    assert infer_classes([Path("site")]) == ("ill", "well")
    images = open_own(Path("site"), SPEC).load()
    assert images.x[:, 0, 0, 0].tolist() == list(range(8))
    assert images.y.tolist() == [0] * 6 + [1] * 2
    assert together(images.groups.tolist()) == [0, 0, 2, 2, 4, 4, 0, 7]
    assert re.fullmatch(r"Left out of site, .* private/SR1, well/DICOMDIR, .* 1 more.", *logged)
    assert len(pictures_below(Path("site"))[0]) == 8


def test_a_folder_of_pictures_keeps_to_them_whatever_lies_beside_them(logged):
    save_dicom("site/ill/1.dcm", RAMP)
    save_dicom("site/originals/IM1", RAMP)
    Path("site/ill/IM2").write_bytes(sample("MR_truncated.dcm").read_bytes())
    Image.fromarray(RAMP).save("site/ill/1.png")
    source = open_own(Path("site"), SPEC)
    assert (source.files, source.groups) == ([Path("site/ill/1.png")], None)
    assert "such as ill/IM2. The DICOM images are left out" in logged[0]

    Path("site/ill/IM2").unlink()
    Path("site/originals").rename("site/well")
    save_dicom("site/well/2.dcm", RAMP)
    assert len(open_own(Path("site"), SPEC).load()) == 3


@pytest.mark.parametrize("name", ["IM1", "1.dcm"])
@pytest.mark.parametrize("original", ["MR_small.dcm", "MR_small_RLE.dcm", "image_dfl.dcm"])
def test_an_image_that_is_cut_short_never_passes_for_a_report(name, original):
    content = sample(original).read_bytes()
    (file := Path("site/ill", name)).parent.mkdir(parents=True)
    for size in [*range(132, 400, 17), *range(400, len(content) - 200, 331)]:
        file.write_bytes(content[:size])
        with pytest.raises(InputError, match=f"{file}: it is a damaged or incomplete DICOM file"):
            open_own(Path("site"), SPEC).load()


def test_a_dicom_file_with_the_name_of_a_picture_is_told_apart():
    save_dicom("site/ill/1.jpg", RAMP)
    with pytest.raises(InputError, match=r"it is a DICOM file\. Rename it"):
        open_own(Path("site"), SPEC).load()
