import io
import zipfile

import openpyxl
import pytest

from fedgant.common.documents.report import Report
from fedgant.server.presentation.workbook.render import render_workbook
from support.evaluations import evaluated_report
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


def rows_of(sheet):
    headings, *rows = sheet.values
    return [dict(zip(headings, row, strict=True)) for row in rows]


def test_the_sheets_hold_the_models_figures():
    report = evaluated_report(has_test_set=True) | {"class_weights": [0.5, 10]}
    book, evaluation = openpyxl.load_workbook(workbook_of(report)), report["evaluation"]
    pooled, site = evaluation["pooled"], evaluation["sites"]["a"]
    assert [cell.value for cell in book["Model"][2][:6]] == pytest.approx(
        [
            *("held-out", "Balanced accuracy", pooled["balanced_accuracy"]),
            *(*pooled["intervals"]["balanced_accuracy"], 0.5),
        ]
    )
    gained = rows_of(book["Who gained"])[0]
    assert (gained["Client"], gained["Verdict"]) == ("a", "Gained")
    assert [gained[f"Gain{end}"] for end in ("", " from", " to")] == pytest.approx(
        [site["gain"], *site["gain_interval"]]
    )
    kept = rows_of(book["Rounds"])[1]
    assert [kept["Held-out balanced accuracy"], kept["Test balanced accuracy"], kept["Model"]] == (
        pytest.approx(
            [pooled["balanced_accuracy"], evaluation["test"]["balanced_accuracy"], "kept"]
        )
    )
    at_sites = rows_of(book["Held-out by client"])[1]
    assert at_sites == pytest.approx({"Round": 2} | report["rounds"][1]["held_out_by_site"])
    tumour = rows_of(book["Recall and precision"])[1]
    assert (tumour["False alarms"], tumour["Found"]) == tuple(row[1] for row in pooled["confusion"])
    assert list(book["Confusion, test"].values)[2] == (
        "tumour",
        *evaluation["test"]["confusion"][1],
    )
    assert rows_of(book["Thresholds"])[0]["Threshold"] == pooled["thresholds"][0]["threshold"]
    assert list(book["Class weights"].values)[2] == ("tumour", 10)
    (line,) = book["ROC"]._charts[0].series
    assert line.yVal.numRef.f == f"ROC!$D$2:$D${len(pooled['roc'][1]) + 1}"


def test_a_missing_figure_has_no_baseline_that_could_be_taken_for_it():
    report = evaluated_report()
    report["evaluation"]["pooled"]["auroc"] = None
    rows = rows_of(openpyxl.load_workbook(workbook_of(report))["Model"])
    assert [row["Without looking"] for row in rows if row["Measure"] == "AUROC"] == [None]


def test_it_opens_on_the_models_warnings():
    report = evaluated_report(skill=0) | {"notes": ["Too weak."]}
    warnings = [row[1] for row in openpyxl.load_workbook(workbook_of(report)).active.values][1:]
    assert warnings[:3] == [*report["evaluation"]["warnings"], "Too weak."]


def test_names_stay_text_among_the_models_figures():
    file = workbook_of(evaluated_report(AWKWARD_NAMES, AWKWARD_NAMES, images=96))
    book = openpyxl.load_workbook(file)
    for sheet in ("Held-out by client", "Confusion, held-out"):
        assert next(book[sheet].values)[1:] == AWKWARD_NAMES
    assert {row["Client"] for row in rows_of(book["Who gained"])} == set(AWKWARD_NAMES)
    assert not any(cell.data_type == "f" for sheet in book for row in sheet for cell in row)
