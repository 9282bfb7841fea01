"""What needs attention while a run goes on. docs/monitoring.md gives each kind's condition."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from rich.filesize import decimal

from fedgant.common.documents.status import Alert, RunStatus
from fedgant.common.text import counted, format_duration, listed
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.observations import Observations
from fedgant.server.logic.site_losses import Far
from fedgant.server.logic.state import State
from fedgant.server.logic.time_left import typical_round

KINDS = (
    "disk",
    "quorum",
    "lost",
    "slow",
    "stalled",
    "left-out",
    "invite",
    "high-loss",
    "low-loss",
)
"""The most urgent first."""
_PUBLIC = {"quorum", "lost", "stalled", "left-out"}
"""These follow from what every viewer is shown."""

_FORECAST_MARGIN = 0.8
_STALL_RATIO = 3
_STALL_SECONDS = 60.0
_SPARE_BYTES = 100_000_000
_LOW_DISK_PART, _LOW_DISK_BYTES = 0.05, 5_000_000_000
_MOST_INVITES = 5


def find_alerts(
    status: RunStatus,
    state: State,
    now: float,
    deadline: float | None,
    attendance: Attendance,
    observed: Observations,
    far: Mapping[str, Far],
) -> tuple[Alert, ...]:
    """Gives at most one alert of each kind, but for invites."""
    members = [name for name in far if not attendance.is_revoked(name)]
    found = [
        _about_sites(kind, status, {name for name in members if far[name] == kind})
        for kind in ("high-loss", "low-loss")
    ]
    if not status.is_over:
        away = (client.name for client in status.clients if client.state == "away")
        lost = [name for name in away if observed.is_long_silent(name, now, state.started_at)]
        ends = {n: end for n, end in observed.ends_of(status.awaited).items() if n not in lost}
        slow = {
            name
            for name, end in ends.items()
            if deadline and (end - now) * _FORECAST_MARGIN > deadline - now
        }
        # A round that waits for a large site or a poor link is long, but not stalled.
        is_moving = status.awaited and all(
            ends.get(name, now) > now or observed.is_transferring(name) for name in status.awaited
        )
        found += [
            _disk(state, observed),
            _quorum(state, attendance) if lost else None,
            _lost(lost),
            _about_sites("slow", status, slow),
            None if is_moving else _stalled(state, now),
            _left_out(state, attendance, lost),
            *_invites(attendance),
        ]
    return tuple(sorted(filter(None, found), key=lambda alert: KINDS.index(alert.kind)))


def alerts_for_member(status: RunStatus) -> tuple[Alert, ...]:
    """Of a status from which the other clients' figures are gone, so that no text can have one."""
    shown = list[Alert | None]()
    for alert in status.alerts:
        if alert.kind in _PUBLIC:
            shown.append(alert)
        elif status.viewer in alert.clients and alert.kind != "invite":
            shown.append(_about_sites(alert.kind, status, {status.viewer}))
        elif alert.clients == (status.viewer,):
            shown.append(alert)
    return tuple(filter(None, shown))


def _about_sites(kind: str, status: RunStatus, names: set[str]) -> Alert | None:
    if not (sites := [client for client in status.clients if client.name in names]):
        return None
    if kind == "slow":
        who = listed(f"{site.name} ({site.task_progress or 0:.0%} done)" for site in sites)
        text = (
            f"At the pace so far, {who} will miss the deadline, and that work will not count. "
            "The operator can raise the timeout with `fedgant amend`."
        )
    else:
        who = listed(f"{site.name} ({site.train_loss:.3g})" for site in sites)
        others = [c.train_loss for c in status.clients if c.name not in names]
        known = [loss for loss in others if loss is not None]
        usual = f" ({'median ' * (len(known) > 1)}{median(known):.3g})" if known else ""
        side, cause = "above", "The labels there may be wrong, or the images unlike the others'."
        if kind == "low-loss":
            side, cause = "below", "The images there may be all of one class, or very few."
        text = f"The training loss of {who} is far {side} that of the rest{usual}. {cause}"
    return Alert(kind=kind, text=text, clients=tuple(site.name for site in sites))


def _lost(names: Sequence[str]) -> Alert | None:
    text = (
        f"The coordinator has lost contact with {listed(names)}. A client that is started again "
        "with the same command gets its seat back."
    )
    return Alert(kind="lost", text=text, clients=tuple(names)) if names else None


def _quorum(state: State, attendance: Attendance) -> Alert | None:
    round_ = state.open_round
    if not round_ or round_.stage != "training":
        return None
    quorum = attendance.quorum(state)
    able = {*round_.answered, *filter(attendance.is_connected, state.clients)}
    able -= round_.rejections.keys()
    if round_.masking and round_.masking.stage != "keys":
        quorum, able = round_.masking.threshold, able & round_.masking.weights.keys()
    text = (
        f"Round {round_.number} needs {counted(quorum, 'client')}, and has {len(able):,} to count "
        "on. Unless more come back, the run stops at the deadline. It can be resumed."
    )
    return Alert(kind="quorum", text=text) if len(able) < quorum else None


def _stalled(state: State, now: float) -> Alert | None:
    typical, elapsed = typical_round(state), round_seconds(state, now)
    if typical is None or (elapsed or 0) <= max(typical * _STALL_RATIO, typical + _STALL_SECONDS):
        return None
    text = (
        f"Round {len(state.rounds)} is taking over {_STALL_RATIO} times as long as the recent "
        f"ones, which took about {format_duration(typical)}."
    )
    return Alert(kind="stalled", text=text)


def round_seconds(state: State, now: float) -> float | None:
    """How long the present round has taken so far, with the tests of its model."""
    if state.failure:
        return None
    if state.open_round:
        return now - state.open_round.opened_at
    if (tests := state.open_tests) and not tests.is_final:
        return (state.rounds[-1].duration or 0) + now - tests.opened_at
    return None


def _left_out(state: State, attendance: Attendance, lost: Sequence[str]) -> Alert | None:
    if state.phase != "training" or not state.rounds_done:
        return None
    last = state.rounds[state.rounds_done - 1]
    explained = {*lost, *last.diffs, *state.rounds[-1].diffs}
    names = [n for n in last.picked if n not in explained and not attendance.is_revoked(n)]
    text = f"Round {last.number} closed without a usable diff from {listed(names)}."
    return Alert(kind="left-out", text=text, clients=tuple(names)) if names else None


def _disk(state: State, observed: Observations) -> Alert | None:
    if not (disk := observed.disk):
        return None
    diffs = state.rounds[state.rounds_done - 1].diffs.values() if state.rounds_done else ()
    needed = 2 * sum(diff.size for diff in diffs) + _SPARE_BYTES
    text = (
        f"The coordinator's disk has only {decimal(disk.free)} free, of {decimal(disk.size)}. If "
        "it fills up, the run stops until there is room again."
    )
    is_low = disk.free < max(needed, min(disk.size * _LOW_DISK_PART, _LOW_DISK_BYTES))
    return Alert(kind="disk", text=text) if is_low else None


def _invites(attendance: Attendance) -> Iterator[Alert]:
    expiries = attendance.expiries
    names = [n for n in attendance.expected if n in expiries and expiries[n].stage != "far"]
    names.sort(key=lambda name: expiries[name].at)
    for name in names[:_MOST_INVITES]:
        yield Alert(kind="invite", text=expiries[name].with_cost(name), clients=(name,))
    if rest := names[_MOST_INVITES:]:
        text = f"An invite has also expired, or soon will, for {listed(rest)}."
        yield Alert(kind="invite", text=text, clients=tuple(rest))
