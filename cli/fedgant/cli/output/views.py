"""A run's status as tables and lines."""

from collections.abc import Iterable, Sequence

from rich.filesize import decimal

from fedgant.cli.output.terminal import print_table, say
from fedgant.common.documents.status import (
    ClientStatus,
    Contribution,
    Progress,
    RoundStatus,
    RunStatus,
)
from fedgant.common.metrics import ACCURACY, LOSS, METRICS
from fedgant.common.text import counted, figure, format_duration


def print_status(status: RunStatus) -> None:
    say(f"Run {status.run_id}: {status.phase}", style="bold")
    if status.waiting_for:
        say(f"Waiting for {status.waiting_for}")
    if status.deadline:
        say(f"That wait ends by {status.deadline}")
    if status.progress:
        say(progress_line(status.progress))
    if status.error:
        say(status.error)
    if status.rounds:
        _print_rounds(status.rounds)
    print_ignored(status)
    if status.phase == "done":
        print_outcome(status)
    elif status.clients:
        _print_clients(status)


def print_round(round_: RoundStatus) -> None:
    _print_rounds([round_])
    say()
    say(f"Picked: {', '.join(round_.picked)}")
    say(f"Reported: {', '.join(round_.reported) or 'nobody'}")
    answered = {*round_.reported, *(rejection.name for rejection in round_.rejected)}
    if silent := [name for name in round_.picked if name not in answered]:
        say(f"{'Still awaited' if round_.state == 'training' else 'Missed'}: {', '.join(silent)}")
    if round_.client_accuracy is not None:
        say(f"Accuracy on the reporters' own data, before it: {round_.client_accuracy:.1%}")


def print_ignored(status: RunStatus) -> None:
    for line in ignored_lines(status):
        say(line, style="yellow")


def ignored_lines(status: RunStatus) -> list[str]:
    return [
        f"Round {push.round}: a push from {push.name} was ignored, because {push.reason}."
        for push in status.ignored
    ]


def print_outcome(status: RunStatus) -> None:
    print_scores(status.clients, status.contributions, status.notes)
    reached = ACCURACY.format(status.rounds[-1].value(ACCURACY.on_test_data))
    result = f", at {reached} test {ACCURACY.label}" if reached else ""
    say(f"Done after {counted(len(status.rounds), 'round')}{result}.", style="bold")


def print_scores(
    members: Sequence[ClientStatus], contributions: Sequence[Contribution], notes: Sequence[str]
) -> None:
    clients = {client.name: client for client in members}
    ranked = sorted(contributions, key=lambda entry: -(entry.share or 0))
    if ranked:
        _print_table(
            {
                "Client": entry.name,
                "Images": f"{clients[entry.name].samples:,}",
                "Classes": figure(clients[entry.name].classes, "d"),
                "GANT": figure(entry.gant, ".3f"),
                "Share": figure(entry.share, ".1%"),
                "Interval": " to ".join(f"{end:.1%}" for end in entry.share_interval),
                "Payout": entry.payout,
                "On test data": figure(entry.share_on_test_data, ".1%"),
            }
            for entry in ranked
        )
    say()
    for entry in ranked:
        for flag in entry.flags:
            say(f"{entry.name}: {flag}", style="yellow")
    for note in notes:
        say(note, style="yellow")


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


def _print_rounds(rounds: Sequence[RoundStatus]) -> None:
    _print_table(
        {
            "Round": str(round_.round),
            "State": round_.state,
            "Reported": f"{len(round_.reported)}/{len(round_.picked)}",
            **{m.title: m.format(round_.value(m.on_test_data)) for m in METRICS},
            "Train loss": LOSS.format(round_.train_loss),
            "Time": None if round_.duration is None else format_duration(round_.duration),
            "Moved": decimal(round_.bytes_up + round_.bytes_down),
        }
        for round_ in rounds
    )
    for round_ in rounds:
        for line in rejection_lines(round_):
            say(line, style="yellow")


def _print_clients(status: RunStatus) -> None:
    _print_table(
        {
            "Client": client.name,
            "Images": f"{client.samples:,}",
            "Classes": figure(client.classes, "d"),
            "Audition": client.audition,
            "Connected": _connected(client),
        }
        for client in status.clients
    )


def _connected(client: ClientStatus) -> str | None:
    if client.revoked:
        return "revoked"
    return None if client.connected is None else ("no", "yes")[client.connected]


def _print_table(entries: Iterable[dict[str, str | None]]) -> None:
    print_table(entries, text_columns=("Client", "State", "Audition", "Connected"))
