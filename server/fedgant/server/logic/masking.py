"""The steps of a round with secure aggregation, once its clients have trained and sent keys."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from fedgant.common.masking import rules
from fedgant.common.text import counted, format_duration, listed
from fedgant.server.logic import events
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.early_stopping import failed_round
from fedgant.server.logic.state import Round, State
from fedgant.server.logic.waiting import Wait, deadline_from, deadline_of, wait_for

DUTIES: Mapping[rules.Stage, str] = {
    "keys": "train and send keys",
    "shares": "share the secrets of the masks",
    "diff": "send a masked diff",
    "signature": "sign the list of survivors",
    "unmasking": "help to unmask the sum",
}


@dataclass(frozen=True)
class FixRoster:
    """The step of settling who masks in this round: all that have sent keys."""

    names: tuple[str, ...]
    threshold: int


Step = FixRoster | events.MaskingAdvanced


def find_mismatch(round_: Round) -> events.DiffRejected | None:
    """A client that has trained from something else than most. The others would refuse it."""
    bases = {name: round_.masking.bases[name] for name in round_.answered if round_.masking}
    counts = Counter(bases.values())
    usual = max(sorted(counts), key=counts.__getitem__, default=None)
    for name in sorted(name for name in bases if bases[name] != usual):
        reason = (
            "it was trained from another model or settings than the others; check that client's "
            "--model and its version of fedgant"
        )
        return events.DiffRejected(name=name, round=round_.number, reason=reason)
    return None


def fix_roster(round_: Round, quorum: int) -> FixRoster:
    names = tuple(sorted(round_.answered))
    return FixRoster(names, rules.least_threshold(len(names), quorum))


def after_the_roster(
    state: State, round_: Round, now: float, attendance: Attendance
) -> Wait | events.MaskingAdvanced | events.RoundSealed | events.RunStopped | events.RunFailed:
    """Nobody stands in any more, since the masks are made for the roster."""
    masking, timeout = round_.masking, state.settings.federation.round_timeout
    assert masking
    deadline = deadline_from(state, masking.opened_at, timeout)
    has_enough = len(round_.answered) >= masking.threshold
    silent = sorted(filter(round_.awaits, round_.picked))

    def is_awaited(name: str) -> bool:
        if not has_enough:
            return now < deadline
        # The sum is settled by now, so a client that is away loses nothing.
        if masking.has_survivors and attendance.is_away(name):
            return False
        return now < deadline_of(state, name, deadline, timeout, attendance)

    duty = DUTIES[masking.stage]
    if awaited := [*filter(is_awaited, silent)]:
        return wait_for(awaited, f"{duty} in round {round_.number}", deadline, attendance)
    if has_enough:
        is_last = masking.stage == rules.STAGES[-1]
        return events.RoundSealed() if is_last else events.MaskingAdvanced(at=now)
    reasons = sorted({**round_.rejections, **masking.declined}.items())
    causes = [f"{name}: {reason}" for name, reason in reasons[:5]]
    if silent:
        within = f"federation.round_timeout ({format_duration(timeout)})"
        causes.append(f"{listed(silent)}: nothing within {within}")
    way_on = (
        "Nothing is masked yet, so the same commands begin it again with new keys."
        if masking.can_restart
        else "Its sum stays masked. It can go on only with the same clients, each with its state "
        "folder."
    )
    heading = (
        f"Round {round_.number} needs {counted(masking.threshold, 'client')} to {duty}, and has "
        f"{len(round_.answered)}. {way_on}"
    )
    return failed_round(state, "\n  ".join([heading, *causes]))
