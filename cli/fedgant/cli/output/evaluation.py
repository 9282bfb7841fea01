"""One model's figures on one set of images, in the terminal."""

from collections.abc import Iterable, Sequence

from fedgant.cli.output.terminal import print_table, say
from fedgant.common.documents.evaluation import Interval, Metrics
from fedgant.common.metrics import CHOSEN_METRICS
from fedgant.common.text import counted, figure, printable

_MOST_ROWS = 30
_MOST_COLUMNS = 12


def print_warnings(warnings: Iterable[str]) -> None:
    """They belong before any figure."""
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"Note: {note}")


def sample_size(metrics: Metrics) -> str:
    """As in `600 images of 150 patients or groups`."""
    groups = counted(metrics.groups, "patient or group", "patients or groups")
    return counted(metrics.images, "image") + f" of {groups}" * (metrics.groups < metrics.images)


def print_metrics(metrics: Metrics, classes: Sequence[str], *, is_multi_label: bool) -> None:
    """Prints the five metrics, each class's figures, the confusion matrix and any thresholds."""
    print_table(
        (
            {
                "Metric": metric.title,
                "Value": metric.format(metrics.value(metric.name)),
                "95% interval": metric.format_interval(metrics.interval(metric.name)),
            }
            for metric in CHOSEN_METRICS.values()
        ),
        {"Metric"},
    )
    _print_classes(metrics, classes)
    if metrics.confusion and len(classes) <= (_MOST_ROWS if is_multi_label else _MOST_COLUMNS):
        _print_confusion(metrics.confusion, classes, is_multi_label)
    if metrics.thresholds:
        _print_thresholds(metrics, classes[1])


def _percent(value: float | None, interval: Interval | None = None) -> str | None:
    ends = f" ({100 * interval[0]:.0f} to {100 * interval[1]:.0f})" if interval else ""
    return None if value is None else f"{value:.1%}{ends}"


def _print_classes(metrics: Metrics, classes: Sequence[str]) -> None:
    shown, has_groups = list(range(len(classes))), metrics.groups < metrics.images
    if len(classes) > _MOST_ROWS:
        known = [(recall, i) for i, recall in enumerate(metrics.recall) if recall is not None]
        shown = [index for _, index in sorted(known)[:_MOST_ROWS]] or shown[:_MOST_ROWS]
    print_table(
        (
            {
                "Class": classes[i],
                "Images": f"{metrics.class_images[i]:,}",
                "Groups": f"{metrics.class_groups[i]:,}" if has_groups else None,
                "Recall": _percent(metrics.recall[i], metrics.recall_intervals[i]),
                "Precision": _percent(metrics.precision[i], metrics.precision_intervals[i]),
                "AUROC": figure(metrics.class_auroc[i], ".3f"),
            }
            for i in shown
        ),
        {"Class"},
    )
    if len(shown) < len(classes):
        say(f"These {len(shown)} of the {len(classes):,} classes have the lowest recall.")
    say("Recall is the share of a class's images that the model finds.")
    say("Precision is how often it is right when it answers that class.")


def _print_confusion(
    confusion: Sequence[Sequence[int]], classes: Sequence[str], is_multi_label: bool
) -> None:
    if is_multi_label:
        first, headings = "Class", ["Rightly no", "Wrongly yes", "Missed", "Found"]
    else:
        first, headings = "True class", [f"As {printable(name)}" for name in classes]
    print_table(
        (
            {first: name, **dict(zip(headings, map("{:,}".format, row), strict=True))}
            for name, row in zip(classes, confusion, strict=True)
        ),
        {first},
    )


def _print_thresholds(metrics: Metrics, positive: str) -> None:
    print_table(
        (
            {
                "Wanted": f"{one.wanted:.0%}",
                # Rounding it would change what it finds.
                "Threshold": repr(one.threshold),
                "Sensitivity": _percent(one.sensitivity, one.sensitivity_interval),
                "Specificity": _percent(one.specificity),
                "Precision": _percent(one.precision),
            }
            for one in metrics.thresholds
        ),
        (),
    )
    say(f"`fedgant predict --threshold P` answers {positive!r} from a probability of P.")
    say("These were chosen on the same images, so expect a little less on new ones.")
