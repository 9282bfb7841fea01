"""Filling in the page's templates from a report."""

import base64
import functools
import hashlib
import json
from decimal import Decimal

import jinja2

from fedgant.common.config.data import is_large
from fedgant.common.config.loader import by_key
from fedgant.common.documents.report import Report
from fedgant.common.documents.status import curve_points
from fedgant.common.metrics import ACCURACY, METRICS
from fedgant.common.text import counted, printable
from fedgant.server.presentation.free_riders import describe_check
from fedgant.server.presentation.gains import Gains
from fedgant.server.presentation.page import quality_charts
from fedgant.server.presentation.page.charts import (
    MARKS,
    LineChart,
    attendance,
    chosen_charts,
    line_chart,
)
from fedgant.server.presentation.page.gallery import Gallery
from fedgant.server.presentation.quality import Quality
from fedgant.server.presentation.ranking import Ranking

_MOST_BEFORE_A_CROWD = 20
_MOST_PAID = 1000
_MOST_EXPLAINED = 100
_MOST_CLASS_CELLS = 2000
_MOST_CLASSES = 200
_MOST_CHECKS = 20
_MOST_DRAWN = 200


def render_page(report: Report, report_sha256: str, gallery: Gallery | None, made_by: str) -> str:
    ranking = Ranking.of(report.clients)
    explained = ranking.ranked[:_MOST_EXPLAINED]
    classes = min(len(report.images.classes), _MOST_CLASSES)
    settings = dict(by_key(report.settings))
    accuracies = curve_points(ACCURACY.on_test_data, report.rounds[-1:])
    quality = Quality.of(report)
    style = _templates().get_template("style.css").render(report_sha256=report_sha256)
    # Any other report keeps the very page that earlier releases drew, and so verifies in full.
    if quality or report.class_weights:
        style += "\n\n" + _templates().get_template("quality.css").render()
    page = _templates().get_template("page.html")
    return page.render(
        report=report,
        report_sha256=report_sha256,
        edition=made_by,
        style=style,
        style_sha256=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        settings=settings,
        evidence=settings.get("scoring.evidence"),
        accuracy=accuracies[0][1] if accuracies else None,
        is_crowd=len(report.clients) > _MOST_BEFORE_A_CROWD,
        has_large_images=is_large(report.images.shape),
        ranking=ranking,
        paid=ranking.ranked[:_MOST_PAID],
        explained=explained,
        shown_classes=range(min(classes, _MOST_CLASS_CELLS // max(len(explained), 1))),
        gallery=gallery,
        checks=list(map(describe_check, report.free_rider_checks[:_MOST_CHECKS])),
        quality=quality,
        quality_charts=quality_charts,
        gains=Gains.of(report.evaluation) if report.evaluation else None,
        most_gains=_MOST_PAID,
        heaviest=sorted(
            zip(report.images.classes, report.class_weights or (), strict=False),
            key=lambda pair: -pair[1],
        ),
        is_multi_label=report.images.is_multi_label,
        charts=_charts(report, quality, [client.name for client in report.clients[:_MOST_DRAWN]]),
        attendance=attendance(report.rounds, [client.name for client in explained]),
        rejections=[(r.round, rejection) for r in report.rounds for rejection in r.rejected],
        marks=MARKS,
    )


def _charts(report: Report, quality: Quality | None, sites: list[str]) -> list[LineChart]:
    kept = quality.kept_round if quality else None
    charts = chosen_charts(quality.metric, report.rounds, sites, kept) if quality else []
    return charts + [chart for m in METRICS if (chart := line_chart(m, report.rounds, kept))]


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedgant.server.presentation.page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "text": _text,
        "figure": _figure,
        "money": lambda amount: _text(f"{Decimal(amount):,}"),
        "part": lambda value, whole=1: f"{100 * min(max(value / whole, 0), 1):.2f}%",
        "setting": lambda value: _text(
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        ),
        "counted": counted,
        "or_dash": lambda shown: _text(shown, 40) or "\N{EN DASH}",
    }
    return environment


def _text(text: str, most: int = 100) -> str:
    return printable(text if len(text) <= most else f"{text[: most - 1]}…")


def _figure(value: float | None, spec: str) -> str:
    return "\N{EN DASH}" if value is None else _text(format(value, spec), 20)
