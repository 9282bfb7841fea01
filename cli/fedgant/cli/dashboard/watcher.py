"""Following a run on a thread, once for all the pages that are open."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from fedgant.cli.following import Source
from fedgant.common.documents.status import RunStatus
from fedgant.common.errors import FedgantError, explained

_MOST_DETAILS_KEPT = 16
_REFUSED_SECONDS = 30.0
"""The pause before asking again after a refusal."""


@dataclass(frozen=True)
class Snapshot:
    """All that is known of the run at one moment."""

    status: RunStatus | None = None
    lost: str = ""
    """Why the status is out of date, if it is."""
    heard_at: float = 0
    """When the status came."""
    error: FedgantError | None = None
    """What waiting alone will not mend, such as a revoked invite."""
    version: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def trouble(self) -> str:
        return str(self.error or self.lost)

    @property
    def is_stale(self) -> bool:
        return bool(self.trouble)

    @property
    def is_done(self) -> bool:
        return bool(self.status and self.status.phase == "done")


class Watcher:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.snapshot = Snapshot()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._fetching = threading.Lock()
        self._details: dict[Hashable, tuple[object, RunStatus]] = {}
        threading.Thread(target=self._follow, daemon=True).start()

    def after(self, version: str, most_seconds: float | None = None) -> Snapshot:
        """Waits for a snapshot of another version."""
        with self._changed:
            self._changed.wait_for(lambda: self.snapshot.version != version, most_seconds)
            return self.snapshot

    def snapshots(self) -> Iterator[Snapshot]:
        version = ""
        while True:
            yield (snapshot := self.after(version))
            version = snapshot.version

    def close(self) -> None:
        self._closed.set()
        self.source.close()

    def _follow(self) -> None:
        while True:
            try:
                for update in self.source.follow(patient=True):
                    heard_at = self.snapshot.heard_at if update.lost else time.time()
                    # After a refusal, the source starts afresh and has no status.
                    status = update.status or self.snapshot.status
                    self._publish(status=status, lost=update.lost, heard_at=heard_at, error=None)
                return
            except Exception as error:
                # A page that is no longer kept up must say so, whatever the cause.
                known = explained(error)
                self._publish(error=known or FedgantError("The dashboard has met an error."))
                if not known:
                    raise
            # An invite that has expired may be renewed.
            if self._closed.wait(_REFUSED_SECONDS):
                return

    def _publish(self, **changes: Any) -> None:
        with self._changed:
            self.snapshot = replace(self.snapshot, version=secrets.token_hex(8), **changes)
            self._changed.notify_all()

    def with_site(self, snapshot: Snapshot, name: str) -> RunStatus | None:
        """The status with one client's figure in each round, which a crowd's otherwise lacks."""
        rounds = snapshot.status.rounds if snapshot.status else ()
        closed = sum(round_.state == "done" for round_ in rounds)
        return self._detail(snapshot, name, closed, lambda: self.source.now(site=name))

    def with_round(self, snapshot: Snapshot, number: int) -> RunStatus | None:
        """The status with one round alone, and the names that a crowd's status leaves out."""
        known = snapshot.status and snapshot.status.only_round(number)
        if not (known and known.rounds):
            return None
        if known.rounds[0].picked:
            return known
        stage = known.rounds, known.round_sites
        return self._detail(snapshot, number, stage, lambda: self.source.round(number))

    def _detail(
        self, snapshot: Snapshot, what: Hashable, stage: object, fetch: Callable[[], RunStatus]
    ) -> RunStatus | None:
        """Asks once for each `stage`. Where that fails, it gives the last answer, if any."""
        key = (run_id := snapshot.status and snapshot.status.run_id), what
        with self._fetching:
            known_at, known = self._details.pop(key, (None, None))
            if known_at != stage and not snapshot.is_stale:
                with contextlib.suppress(FedgantError, OSError):
                    if (found := fetch()).run_id == run_id:
                        known_at, known = stage, found
            if known:
                self._details[key] = known_at, known
            if len(self._details) > _MOST_DETAILS_KEPT:
                del self._details[next(iter(self._details))]
            return known
