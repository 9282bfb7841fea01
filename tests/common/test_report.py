import json

import pytest

from fedgant.common.documents.report import read_report
from fedgant.common.errors import InputError
from support.reports import made_up_report, released


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_every_released_report_reads_with_all_its_figures(version, tmp_path):
    run = released(version, tmp_path) / "finished"
    stated = json.loads((run / "report.json").read_text())
    report = read_report(run)
    assert report == read_report(str(run / "report.json")) == read_report(run / "clients" / "1")
    read = report.model_dump(mode="json", exclude_unset=True)
    assert read == stated


def test_a_later_releases_fields_are_ignored(tmp_path):
    content = made_up_report() | {"new": 1}
    content["clients"][0]["new"] = 2
    content["images"]["augment"] = ["flip"]
    (tmp_path / "report.json").write_text(json.dumps(content))
    assert read_report(tmp_path).images.augment == ("flip",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("{", "Invalid JSON"),
        (json.dumps(made_up_report() | {"clients": [{}]}), "clients.0.name: Field required"),
        (json.dumps(made_up_report() | {"test_set_sizes": [1]}), "one figure for each class"),
    ],
    ids=["missing", "cut", "incomplete", "ragged"],
)
def test_what_is_no_report_is_refused_with_the_cause(content, cause, tmp_path):
    if content:
        (tmp_path / "report.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_report(tmp_path)
