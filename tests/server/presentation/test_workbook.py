import io
import zipfile

import openpyxl
import pytest

from fedgant.common.documents.report import Report
from fedgant.server.presentation.workbook.render import render_workbook
from support.reports import AWKWARD_NAMES, made_up_report


def workbook_of(report):
    return io.BytesIO(render_workbook(Report.model_validate(report), "hash", "edition"))


def test_the_sheets_hold_the_reports_figures_as_numbers():
    book = openpyxl.load_workbook(workbook_of(report := made_up_report()))
    assert book.sheetnames == ["Scores", "Rounds", "Accuracy by class", "Label mix", "About"]
    assert [cell.value for cell in book["Scores"][2][:5]] == ["a", 0.5, 0.45, 0.55, 30_000]
    assert book["Scores"]["B2"].number_format == "0.00%"
    last = dict(zip(*(list(book["Rounds"].values)[row] for row in (0, 3)), strict=True))
    assert last["Test loss"] == pytest.approx(report["rounds"][2]["loss"])
    assert (last["Round"], last["Picked"], last["Reported"], last["Missed"]) == (3, 3, 2, "c")
    mix = [cell.value for cell in book["Label mix"][3][1:]]
    assert mix == pytest.approx(report["clients"][1]["class_fractions"])


def test_the_charts_point_at_the_cells():
    book = openpyxl.load_workbook(workbook_of(made_up_report()))
    charts = [chart for sheet in book for chart in sheet._charts]
    assert [[series.val.numRef.f for series in chart.series] for chart in charts] == [
        ["Scores!$B$2:$B$4"],
        ["Rounds!$B$2:$B$4", "Rounds!$D$2:$D$4"],
        ["Rounds!$C$2:$C$4", "Rounds!$E$2:$E$4"],
    ]


def test_it_opens_on_the_warnings():
    book = openpyxl.load_workbook(workbook_of(made_up_report() | {"notes": ["Too weak."]}))
    assert [cell.value for cell in book.active[2]] == ["Warning", "Too weak."]


def test_names_stay_text():
    file = workbook_of(made_up_report(AWKWARD_NAMES, AWKWARD_NAMES))
    book = openpyxl.load_workbook(file)
    assert tuple(cell.value for cell in book["Scores"]["A"][1:]) == AWKWARD_NAMES
    assert tuple(cell.value for cell in book["Label mix"][1][1:]) == AWKWARD_NAMES
    (bars,) = book["Scores"]._charts[0].series
    assert tuple(point.v for point in bars.cat.strRef.strCache.pt) == AWKWARD_NAMES
    with zipfile.ZipFile(file) as archive:
        sheets = b"".join(archive.read(n) for n in archive.namelist() if "worksheets/sheet" in n)
    assert b"<f" not in sheets.replace(b"<formula", b"")
    assert b"hyperlink" not in sheets
