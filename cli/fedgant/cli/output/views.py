"""A run's status as tables and lines."""

from collections.abc import Callable, Iterable, Mapping

from rich.filesize import decimal

from fedgant.cli.output.outcome import print_model_warnings, print_outcome
from fedgant.cli.output.terminal import print_table, say
from fedgant.common.documents.report import Report
from fedgant.common.documents.status import (
    Alert,
    ClientStatus,
    Progress,
    RoundStatus,
    RunStatus,
)
from fedgant.common.metrics import ACCURACY, LOSS, METRICS, chosen_metric
from fedgant.common.names import natural_order
from fedgant.common.text import figure, format_duration

_MOST_ROUNDS_BY_SITE = 8


def print_status(status: RunStatus, report: Report | None = None) -> None:
    say(f"Run {status.run_id}: {status.phase}", style="bold")
    print_model_warnings(status.warnings)
    print_alerts(status.alerts)
    if status.waiting_for:
        say(f"Waiting for {status.waiting_for}")
    if status.deadline:
        say(f"That wait ends by {status.deadline}")
    if status.progress:
        say(progress_line(status.progress))
    if status.time_left and (status.seconds_left_omits or status.may_end_sooner):
        say(f"Time left in the run: {status.time_left}")
    if status.error:
        say(status.error)
    # A finished run's notes tell of them.
    for amendment in status.amendments if status.phase != "done" else ():
        say(f"{amendment.at}  {amendment.describe()}")
    if status.rounds:
        _print_rounds(status)
    print_ignored(status)
    if status.phase == "done":
        print_outcome(status, report)
    elif status.clients:
        _print_clients(status)


def print_round(status: RunStatus) -> None:
    """Prints a status that has only one round."""
    (round_,) = status.rounds
    print_model_warnings(status.warnings)
    _print_rounds(status)
    say()
    say(f"Picked: {', '.join(round_.picked)}")
    say(f"Reported: {', '.join(round_.reported) or 'nobody'}")
    answered = {*round_.reported, *(rejection.name for rejection in round_.rejected)}
    if silent := [name for name in round_.picked if name not in answered]:
        say(f"{'Still awaited' if round_.state == 'training' else 'Missed'}: {', '.join(silent)}")
    if round_.client_accuracy is not None:
        say(f"Accuracy on the reporters' own data, before it: {round_.client_accuracy:.1%}")


def print_alerts(alerts: Iterable[Alert]) -> None:
    for alert in alerts:
        say(f"Warning: {alert.text}", style="yellow")


def print_ignored(status: RunStatus) -> None:
    for line in ignored_lines(status):
        say(line, style="yellow")


def ignored_lines(status: RunStatus) -> list[str]:
    return [
        f"Round {push.round}: a push from {push.name} was ignored, because {push.reason}."
        for push in status.ignored
    ]


def rejection_lines(round_: RoundStatus) -> list[str]:
    return [
        f"Round {round_.round}: the diff from {rejection.name} was rejected, because "
        f"{rejection.reason}."
        for rejection in round_.rejected
    ]


def progress_line(progress: Progress) -> str:
    return "  ".join(filter(None, [progress_count(progress), time_left(progress)]))


def progress_count(progress: Progress) -> str:
    return f"{progress.label} {progress.done}/{progress.total}"


def time_left(progress: Progress) -> str:
    left = progress.seconds_left
    return f"about {format_duration(max(1, round(left)))} left" if left else ""


def _print_rounds(status: RunStatus) -> None:
    """The run's metric takes the place of accuracy."""
    metric = chosen_metric(status.metric)
    best, others = status.best_round, [m for m in METRICS if m is not ACCURACY]
    tested = metric.title if metric.name == ACCURACY.name else metric.on_test_data.heading
    _print_table(
        {
            "Round": str(round_.round),
            "State": round_.state + (", best" if round_.round == best else ""),
            "Reported": f"{len(round_.reported)}/{len(round_.picked)}",
            metric.on_held_out.heading: metric.format(round_.held_out),
            tested: metric.format(round_.value(metric.on_test_data)),
            **{m.title: m.format(round_.value(m.on_test_data)) for m in others},
            "Train loss": LOSS.format(round_.train_loss),
            "At the clients": sites.spread.loss_range if sites.spread else None,
            "Time": None if round_.duration is None else format_duration(round_.duration),
            "Moved": decimal(round_.bytes_up + round_.bytes_down),
        }
        for round_, sites in zip(status.rounds, status.round_sites, strict=True)
    )
    for round_ in status.rounds:
        for line in rejection_lines(round_):
            say(line, style="yellow")
    losses = {sites.round: sites.train_loss for sites in status.round_sites}
    _print_by_site("Train loss", losses, lambda loss: figure(loss, ".3g"))
    held_out = {round_.round: round_.held_out_by_site for round_ in status.rounds}
    _print_by_site(metric.on_held_out.heading, held_out, metric.format)


def _print_by_site(
    title: str,
    by_round: Mapping[int, Mapping[str, float]],
    format_: Callable[[float | None], str | None],
) -> None:
    numbers = [number for number, figures in by_round.items() if figures]
    shown = numbers[-_MOST_ROUNDS_BY_SITE:]
    if not (names := {name for number in shown for name in by_round[number]}):
        return
    rows = (
        {"Client": name} | {str(number): format_(by_round[number].get(name)) for number in shown}
        for name in sorted(names, key=natural_order)
    )
    print_table(rows, ["Client"], f"{title} at each client, by round")
    if len(shown) < len(numbers):
        say("--round N shows an earlier round.")


def _print_clients(status: RunStatus) -> None:
    _print_table(
        {
            "Client": client.name,
            "Images": f"{client.samples:,}",
            "Classes": figure(client.classes, "d"),
            "Audition": client.audition,
            "Solo models": client.solo,
            "Connected": _connected(client),
            "State": None if client.revoked else client.doing,
            "Device": client.device,
            "Speed": client.speed,
            "Last contact": client.last_contact,
        }
        for client in status.clients
    )


def _connected(client: ClientStatus) -> str | None:
    if client.revoked:
        return "revoked"
    return None if client.connected is None else ("no", "yes")[client.connected]


def _print_table(entries: Iterable[dict[str, str | None]]) -> None:
    words = "Client", "State", "Audition", "Solo models", "Connected", "Device", "Last contact"
    print_table(entries, text_columns=words)
