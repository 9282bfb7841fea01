"""No tag of a DICOM file gets into anything that fedgant prints, stores or sends."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid

from support.commands import await_output, fedgant, flags, free_port
from support.datasets import pictures
from support.dicoms import item, save_dicom

MARK = "QZXJ"
TEXTS = ("PatientName", "InstitutionName", "AccessionNumber", "StudyDescription", "ImageComments")
ODD = {
    "SpecificCharacterSet": MARK,
    "StudyInstanceUID": f"1.2.{MARK}",
    "PatientBirthDate": MARK,
    "WindowCenter": ("LO", MARK),
    "VOILUTFunction": MARK,
    "VOILUTSequence": [item(LUTExplanation=MARK)],
    "BurnedInAnnotation": MARK,
}
"""pydicom warns of several of these, but the image can be read."""
BROKEN = [
    {"PhotometricInterpretation": MARK},
    {"RescaleSlope": ("LO", MARK)},
    {"NumberOfFrames": ("LO", MARK)},
    {"Rows": ("LO", MARK)},
    {"SOPClassUID": MARK, "PixelData": MARK.encode()},
]
SETTINGS = {
    **{"data.classes": "[bag, trouser]", "data.shape": "[1, 28, 28]", "data.test": "site"},
    **{"federation.clients": 1, "federation.rounds": 1, "evaluation.holdout": 0.25},
    **{"audition.epochs": 1, "scoring.gant.steps": 1, "scoring.evidence": "samples"},
    "model": "talkative:build",
}
# A user's code may well turn on Python's logging and warnings. This also puts all in the cache.
MODEL = """
import logging, warnings
from torch import nn
from fedgant.common.data import cache, dicom_files

logging.basicConfig(level=logging.DEBUG)
logging.getLogger("matplotlib").setLevel(logging.ERROR)
warnings.simplefilter("always")
cache.LARGE_BYTES = 0

def build(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, num_classes))
"""


@pytest.fixture
def site():
    Path("talkative.py").write_text(MODEL)
    for name in ("bag", "trouser"):
        for number, picture in enumerate(pictures(name, 16)):
            tags = dict.fromkeys(TEXTS, f"{MARK}^{number}") | (ODD if number % 2 else {})
            # pydicom quotes an ID that is too long.
            patient = f"{MARK}-{name}-{number // 2}" * (9 if number < 4 else 1)
            save_dicom(f"site/{name}/{number}", picture * np.uint16(257), PatientID=patient, **tags)
    save_dicom("site/bag/report.dcm", SOPClassUID=uid.BasicTextSRStorage, PatientName=MARK)
    shutil.copytree("site", "broken")
    for number, tags in enumerate(BROKEN):
        save_dicom(f"broken/bag/{number}.dcm", np.zeros((8, 8), "u2"), PatientID=MARK, **tags)
    content = Path("site/bag/1").read_bytes()
    Path("broken/bag/syntax.dcm").write_bytes(
        content.replace(b"1.2.1\0", b"." + MARK.encode() + b"\0")
    )
    Path("broken/bag/cut.dcm").write_bytes(content[: content.rindex(MARK.encode()) + 4])


def test_no_tag_reaches_any_output_folder_or_cache(site, launch, tmp_path):
    settings, address = flags(SETTINGS), f"127.0.0.1:{free_port()}"
    model = "--model=talkative:build"
    server = launch("serve", *settings, "--listen", address, "--out=run")
    await_output(server, address)
    said = [
        fedgant("check", *settings, "--data=site", "--save-samples=samples"),
        fedgant("check", *settings, "--data=broken", code=2),
        fedgant("join", address, model, "--data=broken", "--share-samples", code=2),
        fedgant("join", address, model, "--data=site", "--share-samples"),
        server.finish(),
        fedgant("predict", "run", "site", model),
        fedgant("predict", "run", "broken", model, code=2),
    ]
    assert all(said[n].count("Cannot read the image") == len(BROKEN) + 2 for n in (1, 2, 6))
    assert [text for text in said if MARK in text.upper()] == []
    written = [
        file
        for file in tmp_path.rglob("*")
        if file.is_file() and file.relative_to(tmp_path).parts[0] not in ("site", "broken")
    ]
    assert {".pixels", ".sqlite", ".html", ".log", ".png"} <= {file.suffix for file in written}
    assert [file for file in written if MARK.encode() in file.read_bytes()] == []
