"""The words at the top of the page: what the run is doing, and for how long."""

from datetime import UTC, datetime

from fedgant.common.documents.status import RETRAINED, RunStatus, curve_points
from fedgant.common.metrics import chosen_metric
from fedgant.common.text import format_duration


def headline(status: RunStatus) -> str:
    rounds = f"round {len(status.rounds):,} of {status.total_rounds:,}"
    if status.phase == "done":
        return "The run is done"
    if status.phase == "failed":
        return "The run has failed"
    if status.unattended:
        return f"Interrupted in {rounds}" if status.phase == "training" else "Interrupted"
    if status.phase == "joining":
        is_full = len(status.clients) >= status.total_clients
        return "Preparing for round 1" if is_full else "Clients are joining"
    if status.phase == "training":
        return f"Training, {rounds}"
    if status.progress and status.progress.label == RETRAINED:
        return "Retraining, to measure the shares"
    is_scored = any(client.audition or client.solo for client in status.clients)
    return "Scoring the clients" if is_scored else "Finishing the run"


def time_left(status: RunStatus) -> tuple[str, str]:
    """The estimate, and what it leaves out. An earlier release has one only for the phase."""
    if not status.view and status.progress and (seconds := status.progress.seconds_left):
        return f"about {format_duration(seconds)}", "of this phase"
    left, _, then = status.time_left.partition(", ")
    return left, then


def latest_figure(status: RunStatus) -> tuple[str, str] | None:
    """The run's metric in the latest round that has one, with its heading."""
    metric = chosen_metric(status.metric)
    for curve in metric.curves:
        if points := curve_points(curve, status.rounds):
            number, value = points[-1]
            return f"{curve.heading}, round {number:,}", metric.format(value)
    return None


def moment(text: str | None) -> datetime | None:
    """Reads a time of the status, which a coordinator may have filled with anything."""
    try:
        return datetime.fromisoformat(text or "").astimezone(UTC)
    except (OverflowError, ValueError):
        return None


def clock_time(at: datetime, now: datetime) -> str:
    return f"{at:%H:%M:%S} UTC" if at.date() == now.date() else f"{at:%Y-%m-%d %H:%M} UTC"


def span(start: datetime, end: datetime) -> str:
    return format_duration(max(0, round((end - start).total_seconds())))
