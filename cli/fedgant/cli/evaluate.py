"""`fedgant evaluate`."""

import json
from dataclasses import dataclass
from pathlib import Path

from fedgant.cli.final_model import open_final_model
from fedgant.cli.output.evaluation import print_metrics, print_notes, print_warnings, sample_size
from fedgant.cli.output.terminal import STANDARD_ERROR, say
from fedgant.common import logs
from fedgant.common.config.user_code import ModelSource
from fedgant.common.data.own import OwnData, open_own
from fedgant.common.data.site_names import title
from fedgant.common.documents.evaluation import Metrics
from fedgant.common.documents.report import ImageFormat
from fedgant.common.evaluation.findings import notes_about, warnings_about
from fedgant.common.evaluation.metrics import metrics_of
from fedgant.common.evaluation.sums import Sums
from fedgant.common.models.devices import choose_device
from fedgant.server.storage.folders import ResultsFolder


@dataclass(frozen=True)
class Assessment:
    """A final model's figures on a user's images, and what must be said of them."""

    images: ImageFormat
    metrics: Metrics
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def assess(folder: Path, data: OwnData, model: ModelSource | None, device: str) -> Assessment:
    """Reads the data as data.test is read. A figure must not leave out an unreadable image."""
    command = ["evaluate", f"--data={data if isinstance(data, Path) else 'PATH'}"]
    classifier, report = open_final_model(
        ResultsFolder(folder), model, choose_device(device), command
    )
    images, classes = open_own(data, classifier.images, "test").load(), report.images.classes
    metrics = metrics_of(Sums.of(classifier.predict(images.x), images.y, images.groups))
    warnings = warnings_about(
        metrics,
        classes,
        is_multi_label=report.images.is_multi_label,
        has_class_weights=bool(report.class_weights),
    )
    metric = report.evaluation.metric if report.evaluation else "accuracy"
    return Assessment(report.images, metrics, warnings, notes_about(metrics, classes, metric))


def show_evaluation(
    folder: Path, data: Path, model: str | None, device: str, as_json: bool
) -> None:
    with logs.sent_to(STANDARD_ERROR):
        found = assess(folder, data, model, device)
    classes = found.images.classes
    if as_json:
        words = {"classes": classes, "warnings": found.warnings, "notes": found.notes}
        print(json.dumps(words | found.metrics.model_dump(mode="json")))
        return
    print_warnings(found.warnings)
    say(f"The model of {folder}, on {title(data)}: {sample_size(found.metrics)}")
    print_metrics(found.metrics, classes, is_multi_label=found.images.is_multi_label)
    if found.notes:
        say()
    print_notes(found.notes)
