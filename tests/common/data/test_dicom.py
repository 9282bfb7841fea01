import numpy as np
import pytest

from fedgant.common.data.dicom import patients_of
from support.dicoms import sample, save_dicom

RAMP = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4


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
        ("|||", "|||", "1|1|2|3", [0, 0, 2, 3], "of one study are kept together"),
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
