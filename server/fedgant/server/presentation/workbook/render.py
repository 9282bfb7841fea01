"""What the workbook holds: a sheet each for the scores, the rounds, the model and the classes."""

import io
from collections.abc import Iterable, Iterator
from datetime import datetime

from xlsxwriter import Workbook

from fedgant.common.documents.report import ClientResult, Report
from fedgant.common.documents.status import RoundStatus, added_curves, curve_points
from fedgant.common.metrics import METRICS, ChosenMetric, Curve, Metric, chosen_metric
from fedgant.common.text import money
from fedgant.server.presentation.advice import ByReader
from fedgant.server.presentation.free_riders import describe_check
from fedgant.server.presentation.labels import Labels
from fedgant.server.presentation.quality import Quality
from fedgant.server.presentation.ranking import Ranking
from fedgant.server.presentation.terms import Terms
from fedgant.server.presentation.workbook.charts import curve_chart, share_chart
from fedgant.server.presentation.workbook.quality import about_quality, add_quality, number_format
from fedgant.server.presentation.workbook.sheets import (
    CLIENT,
    COUNT,
    DECIMAL,
    MOST_CELLS,
    PERCENT,
    Cell,
    Column,
    Sheet,
)

_CHART_ROWS = 17
_MONEY = "#,##0.00"
_SHORT_NAME = "Name in the chart"

_EARLIER_INTERVAL = (
    "A 95% interval. It covers only the luck of which test images were generated, and the other "
    "errors are larger."
)
_INTERVAL = (
    "Where the share or the payout would probably lie if contributions could be measured exactly. "
    "It is meant to hold the true figure at least 9 times in 10."
)
_MEASURED = "Measured, by training groups of clients again and testing on the clients' own images."
_ESTIMATED = "Estimated, by letting the clients' own models vote on generated images."

_SCORE_COLUMNS = (
    CLIENT,
    *(Column(heading, "0.00%") for heading in ("Share", "Interval from", "Interval to")),
    Column("Payout", _MONEY, 16),
    Column("Images", COUNT, 10),
    Column("Accuracy alone", PERCENT, 10),
    Column("Shapley value", "0.0000", 10),
    *(Column(f"Rounds {what}", COUNT, 10) for what in ("picked", "credited", "faked")),
    Column("GANT score", DECIMAL),
    Column("Share on real images", "0.00%", 14),
    Column("Flags", width=50),
)
_CURVE_COLUMNS = {
    curve: Column(curve.heading, PERCENT if metric.is_fraction else DECIMAL, width)
    for metric, curve, width in [
        *((m, m.on_test_data, max(len(m.on_test_data.heading) + 1, 12)) for m in METRICS),
        *((m, m.on_own_data, 12) for m in METRICS if m.on_own_data),
    ]
}
_ATTENDANCE_COLUMNS = (
    Column("Seconds", "#,##0.0", 10),
    *(Column(heading, COUNT, 10) for heading in ("Picked", "Reported")),
    *(Column(heading, width=28) for heading in ("Missed", "Rejected")),
)


def render_workbook(report: Report, report_sha256: str, made_by: str) -> bytes:
    content, ranking = io.BytesIO(), Ranking.of(report.clients)
    with Workbook(content, {"in_memory": True}) as book:
        # With a fixed date, the same report gives the same file.
        book.set_properties({"created": datetime(2000, 1, 1), "comments": made_by})
        scores = _add_scores(book, report, ranking)
        if ranking.sharing:
            # A spreadsheet cuts off a chart's long labels, which could make two alike.
            names = CLIENT.heading if report.date is None else _SHORT_NAME
            place = (scores.height + 2, 0) if scores.height <= 20 else (1, scores.width + 1)
            scores.worksheet.insert_chart(*place, share_chart(book, scores, names))
        if reasons := [[c.name, c.reason] for c in ranking.ranked if c.reason]:
            Sheet(book, "Why", [CLIENT, Column("Reason", width=120)], reasons)
        _add_rounds(book, report)
        if report.amendments:
            _add_amendments(book, report)
        add_quality(book, report)
        _add_classes(book, report, ranking.ranked)
        columns = Column("About", width=20), Column("This result", width=110)
        about = Sheet(book, "About", columns, list(_about(report, report_sha256)))
        if _warnings(report):
            about.worksheet.activate()
    return content.getvalue()


def _add_scores(book: Workbook, report: Report, ranking: Ranking) -> Sheet:
    """New columns go last, since formulas refer to these. A report without a date has none."""
    columns, rows = [*_SCORE_COLUMNS], [_score_row(client) for client in ranking.ranked]
    if report.date is None:
        return Sheet(book, "Scores", columns, rows)
    terms, labels = Terms.of(report), Labels(client.name for client in report.clients)
    columns[6] = Column("Accuracy alone, on generated images", PERCENT, 14)
    metric = chosen_metric(report.value_metric or "")
    measure = f"{metric.label}, {'measured' if terms.retrains else 'estimated'}"
    columns += [
        *(Column(f"Payout {end}", _MONEY, 16) for end in ("from", "to")),
        Column("Currency"),
        Column("Owner", width=26),
        Column("Share before the terms", "0.00%"),
        *(
            Column(f"{who} ({measure})" if report.value_metric else who, number_format(metric), 20)
            for who in ("Alone", "Others without it", "All together")
        ),
        Column(_SHORT_NAME, width=40),
    ]
    for row, client in zip(rows, ranking.ranked, strict=True):
        row += [*map(float, client.payout_interval)] if client.payout_interval else [None, None]
        row += [terms.currency, client.owner, client.measured_share]
        row += [client.value_alone, client.value_without, report.value_together]
        row.append(labels.short(client.name))
    return Sheet(book, "Scores", columns, rows)


def _score_row(client: ClientResult) -> list[Cell]:
    return [
        client.name,
        client.share,
        *(client.share_interval or (None, None)),
        float(client.payout) if client.payout else None,
        client.samples,
        client.audition_accuracy,
        client.shapley,
        client.rounds_picked,
        client.rounds_credited,
        client.rounds_faked,
        client.gant,
        client.share_on_test_data,
        "\n".join(client.flags),
    ]


def _add_rounds(book: Workbook, report: Report) -> None:
    metrics: list[Metric | ChosenMetric] = [*METRICS]
    columns = _CURVE_COLUMNS
    if (quality := Quality.of(report)) and (added := added_curves(quality.metric, report.rounds)):
        metrics.insert(0, quality.metric)
        columns = {c: Column(c.heading, number_format(quality.metric)) for c in added} | columns
    rows = [_round_row(round_, columns) for round_ in report.rounds]
    headings = [Column("Round", "0", 8), *columns.values(), *_ATTENDANCE_COLUMNS]
    if quality and quality.kept_round:
        headings.append(Column("Model", width=8))
        rows = [[*row, "kept" if row[0] == quality.kept_round else None] for row in rows]
    rounds = Sheet(book, "Rounds", headings, rows)
    for place, metric in enumerate(metrics):
        drawn = [curve for curve in metric.curves if curve_points(curve, report.rounds)]
        if drawn:
            chart = curve_chart(book, rounds, metric, drawn)
            if rounds.height <= 20:
                rounds.worksheet.insert_chart(rounds.height + 2, 7 * place, chart)
            else:
                rounds.worksheet.insert_chart(1 + _CHART_ROWS * place, rounds.width + 1, chart)


def _add_amendments(book: Workbook, report: Report) -> None:
    columns = [
        Column("Time, UTC", width=22),
        Column("Amendment", width=70),
        Column("Setting", width=26),
        *(Column(heading, "General") for heading in ("Before", "After")),
        CLIENT,
    ]
    rows: list[list[Cell]] = []
    for made in report.amendments:
        told: list[Cell] = [made.at, made.describe()]
        rows += [[*told, change.key, change.before, change.after, None] for change in made.changes]
        if name := made.revoked or made.readmitted:
            rows.append([*told, None, None, None, name])
    Sheet(book, "Amendments", columns, rows)


def _round_row(round_: RoundStatus, curves: Iterable[Curve]) -> list[Cell]:
    answered = {*round_.reported, *(rejection.name for rejection in round_.rejected)}
    return [
        round_.round,
        *map(round_.value, curves),
        round_.duration,
        len(round_.picked),
        len(round_.reported),
        ", ".join(name for name in round_.picked if name not in answered),
        "\n".join(f"{rejection.name}: {rejection.reason}" for rejection in round_.rejected),
    ]


def _add_classes(book: Workbook, report: Report, clients: list[ClientResult]) -> None:
    classes = report.images.classes[: _shown_classes(report)]
    columns = [CLIENT, *(Column(name, PERCENT, 13) for name in classes)]
    for name, field, colour in (
        ("Accuracy by class", "class_accuracy_audition", "#7fbfe6"),
        ("Label mix", "class_fractions", "#f2c366"),
        ("Classes alone", "class_values_alone", "#7fbfe6"),
        ("Classes without it", "class_values_without", "#7fbfe6"),
    ):
        lists = {client.name: getattr(client, field) for client in clients}
        rows = [[name, *values[: len(classes)]] for name, values in lists.items() if values]
        if not rows:
            continue
        if field == "class_values_without" and (together := report.class_values_together):
            rows.append(["(all together)", *together[: len(classes)]])
        sheet = Sheet(book, name, columns, rows)
        scale = {"type": "2_color_scale", "min_color": "#ffffff", "max_color": colour}
        sheet.worksheet.conditional_format(1, 1, sheet.height, len(classes), scale)


def _shown_classes(report: Report) -> int:
    return min(len(report.images.classes), 10_000, MOST_CELLS // max(len(report.clients), 1))


def _warnings(report: Report) -> list[str]:
    return [*ByReader.of(report).model_warnings, *report.notes]


def _about(report: Report, report_sha256: str) -> Iterator[list[str]]:
    yield from (["Warning", warning] for warning in _warnings(report))
    yield from about_quality(report)
    yield ["Run", report.run_id]
    if report.date is not None:
        yield from _about_the_terms(report)
    yield ["Official", "yes" if report.official else "no"]
    yield ["Report, SHA-256", report_sha256]
    hashed = "Shared layers" if report.has_local_layers else "Model"
    yield [f"{hashed}, SHA-256", report.model_sha256]
    meaning = _EARLIER_INTERVAL if report.date is None else _INTERVAL
    yield ["Interval", f"{meaning} report.html says more, and how to verify this result."]
    for catches, coverage in map(describe_check, report.free_rider_checks):
        yield ["Free-rider check", f"{catches}. {coverage}"]
    if (shown := _shown_classes(report)) < len(report.images.classes):
        yield ["Classes", f"These sheets have the first {shown:,}. The rest are in report.json."]
    yield from (["For the operator", advice] for advice in ByReader.of(report).advice)


def _about_the_terms(report: Report) -> Iterator[list[str]]:
    terms = Terms.of(report)
    yield ["Trained on", report.date or ""]
    if terms.budget:
        yield ["Budget", money(terms.budget, currency=terms.currency)]
    if terms.base:
        yield ["Split equally", f"{100 * terms.base:g}% of the budget"]
    if terms.max_share:
        yield ["Limit for a member", f"{100 * terms.max_share:g}% of the budget"]
    if report.value_metric:
        yield ["Shares", _MEASURED if terms.retrains else _ESTIMATED]
