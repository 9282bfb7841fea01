"""Filling in the page's templates from a report."""

import base64
import hashlib

from fedgant.common.config.data import is_large
from fedgant.common.config.loader import by_key
from fedgant.common.documents.report import Report
from fedgant.common.documents.status import curve_points
from fedgant.common.metrics import ACCURACY, METRICS, chosen_metric
from fedgant.server.presentation.advice import ByReader
from fedgant.server.presentation.free_riders import describe_check
from fedgant.server.presentation.gains import Gains
from fedgant.server.presentation.labels import Labels
from fedgant.server.presentation.page import quality_charts
from fedgant.server.presentation.page.charts import (
    MARKS,
    LineChart,
    attendance,
    chosen_charts,
    line_chart,
)
from fedgant.server.presentation.page.gallery import Gallery
from fedgant.server.presentation.page.templating import templates
from fedgant.server.presentation.quality import Quality
from fedgant.server.presentation.ranking import Ranking
from fedgant.server.presentation.terms import Terms

_MOST_BEFORE_A_CROWD = 20
_MOST_PAID = 1000
_MOST_EXPLAINED, _MOST_EXPLAINED_EARLIER = 200, 100
_MOST_CLASS_CELLS = 2000
_MOST_CLASSES = 200
_MOST_CHECKS = 20
_MOST_DRAWN = 200


def render_page(
    report: Report,
    report_sha256: str,
    gallery: Gallery | None,
    made_by: str,
    labels_may_clash: bool = False,
    key: str | None = None,
) -> str:
    """A report without a date keeps the very page that earlier releases drew, and so verifies in
    full. Only `labels_may_clash` is needed for that, since they could give two names one label.
    `key` is the fingerprint of the one that signs the report.
    """
    ranking, is_earlier = Ranking.of(report.clients), report.date is None
    explained = ranking.ranked[: _MOST_EXPLAINED_EARLIER if is_earlier else _MOST_EXPLAINED]
    classes = min(len(report.images.classes), _MOST_CLASSES)
    settings = dict(by_key(report.settings))
    accuracies = curve_points(ACCURACY.on_test_data, report.rounds[-1:])
    quality, readers = Quality.of(report), ByReader.of(report)
    sheets = {
        "style.css": True,
        "quality.css": quality or report.class_weights,
        "members.css": not is_earlier,
    }
    style = "\n\n".join(
        templates().get_template(sheet).render(report_sha256=report_sha256)
        for sheet, is_needed in sheets.items()
        if is_needed
    )
    names = [*(client.name for client in report.clients), *report.images.classes, *ranking.owners]
    page = templates().get_template("earlier/page.html" if is_earlier else "page.html")
    return page.render(
        labels=Labels(() if labels_may_clash else names),
        terms=Terms.of(report),
        value_metric=chosen_metric(report.value_metric or ""),
        model_warnings=readers.model_warnings,
        model_notes=readers.model_notes,
        advice=readers.advice,
        report=report,
        report_sha256=report_sha256,
        edition=made_by,
        signing_key=key,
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
        attendance=attendance(
            report.rounds,
            [c.name for c in explained],
            {c.name: c.uncredited_rounds for c in explained},
        ),
        rejections=[(r.round, rejection) for r in report.rounds for rejection in r.rejected],
        marks=MARKS,
    )


def _charts(report: Report, quality: Quality | None, sites: list[str]) -> list[LineChart]:
    kept = quality.kept_round if quality else None
    charts = chosen_charts(quality.metric, report.rounds, sites, kept) if quality else []
    return charts + [chart for m in METRICS if (chart := line_chart(m, report.rounds, kept))]
