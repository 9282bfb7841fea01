"""The coordinator's log: a line for each thing that happens, with its round and client."""

import contextlib
import time
from pathlib import Path
from typing import assert_never

from fedgant.common.logs import log_line
from fedgant.common.text import Say, counted, listed
from fedgant.server.live.ledger import Ledger
from fedgant.server.logic import events
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.outliers import oversized
from fedgant.server.logic.state import State
from fedgant.server.logic.status import round_status

_REFUSALS_PER_MINUTE = 20
"""Anyone can be refused, and must not fill the disk that way."""


class Logbook:
    def __init__(self, path: Path, echo: Say | None) -> None:
        self._path = path
        self._echo = echo
        self._minute, self._refusals = 0, 0

    def write(self, round_number: int, client: str | None, text: str) -> None:
        line = log_line(round_number, client, text)
        # A full disk or a closed terminal must not undo what has just been committed.
        with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            print(line, file=file)
        if self._echo:
            with contextlib.suppress(OSError):
                self._echo(line)

    def write_refusal(self, round_number: int, client: str | None, text: str) -> None:
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._refusals = minute, 0
        self._refusals += 1
        if self._refusals <= _REFUSALS_PER_MINUTE:
            self.write(round_number, client, text)

    def write_event(self, event: events.Event, before: State, after: State) -> None:
        round_number = getattr(event, "round", len(after.rounds))
        self.write(round_number, getattr(event, "name", None), _describe(event, before, after))


def _describe(event: events.Event, before: State, after: State) -> str:
    match event:
        case events.RunStarted():
            return f"The coordinator has started, in the {after.phase} phase"
        case events.ClientJoined():
            verb = "rejoined" if event.name in before.clients and not event.afresh else "joined"
            return f"{event.name} {verb} with {counted(event.samples, 'image')}"
        case events.HistogramReceived():
            return "Histogram accepted"
        case events.SamplesReceived():
            return "Sample batch accepted"
        case events.SummaryReceived():
            return "Private summary accepted"
        case events.DiffAccepted(diff=diff):
            return (
                f"{'Diff' if event.round else 'Audition'} accepted: {counted(diff.size, 'byte')}, "
                f"norm {diff.norm:.3g}, loss {diff.epoch_losses[-1]:.3g}"
            )
        case events.DiffRejected() | events.DiffExcluded():
            return f"The diff was rejected, because {event.reason}"
        case events.PushIgnored():
            return f"A push was ignored, because {event.reason}"
        case events.RoundOpened():
            return f"Round opened for {listed(event.picked)}"
        case events.StandInsPicked():
            return (
                f"The quorum is out of reach, so the round is also open to {listed(event.picked)}"
            )
        case events.RoundSealed():
            round_ = after.rounds[-1]
            missing = [name for name in round_.picked if name not in round_.diffs]
            without = f", without {listed(missing)}" if missing else ""
            large = oversized(after, round_)
            kept = f". Far larger than the others, and kept: {listed(large)}" if large else ""
            return f"Aggregating {counted(len(round_.diffs), 'diff')}{without}{kept}"
        case events.RoundClosed():
            return round_status(after, after.rounds[-1]).summary(after.total_rounds)
        case events.RunStopped(cause="patience"):
            return f"The loss has ceased to fall: the run ends with round {event.last_round}"
        case events.RunStopped():
            return f"Told to stop: the run ends with round {event.last_round}"
        case events.RunScored():
            return "The results are written"
        case events.ResultsCollected():
            return "Has collected the results"
        case events.RunFinished():
            return "The run is finished"
        case events.RunFailed():
            return f"The run has failed. {event.reason}"
    assert_never(event)


_REMINDER_SECONDS = 60.0


class Lookout:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._before = ledger.attendance()
        self._lost: set[str] = set()
        self._wait, self._wait_since = "", 0.0

    def note_attendance(self, now: Attendance) -> None:
        before, self._before = self._before, now
        if now == before:
            return
        log, was, is_now = self._ledger.log, before.connected or set(), now.connected or set()
        for name in sorted(set(now.expected) - set(before.expected)):
            log(name, "Invited")
        for name in sorted(set(before.expected) - set(now.expected)):
            log(name, "Its invite is revoked")
        for name in sorted(was - is_now):
            self._lost.add(name)
            log(name, "Not connected any more")
        for name in sorted(self._lost & is_now):
            self._lost.remove(name)
            log(name, "Connected again")
        self._ledger.notify()

    def note_wait(self, reason: str) -> None:
        if reason != self._wait:
            self._wait, self._wait_since = reason, time.monotonic()
        elif time.monotonic() - self._wait_since > _REMINDER_SECONDS:
            self._wait_since = time.monotonic()
            self._ledger.log(None, f"Still waiting for {reason}")
