"""A run's status as its folder gives it, whether or not a coordinator is at work there."""

import time
from contextlib import suppress

from fedgant.common.documents.status import RunStatus
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.observations import UNOBSERVED
from fedgant.server.logic.state import State
from fedgant.server.logic.status import History, run_status
from fedgant.server.logic.status_views import one_round, with_site
from fedgant.server.storage.folders import RunFolder
from fedgant.server.storage.live_file import LiveFile

_UNATTENDED: dict[str, object] = {
    "unattended": True,
    "waiting_for": "a coordinator: none is running, and the same command resumes the run",
    "awaited": (),
    **dict.fromkeys(("awaited_to", "seconds_left_omits"), ""),
    **dict.fromkeys(("progress", "deadline", "seconds_left")),
}


class FolderStatus:
    """Reads a folder again and again, and works out each event and each closed round only once."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._states = folder.store.follow()
        self._histories = {brief: History(brief) for brief in (False, True)}

    def now(self, brief: bool, site: str = "") -> RunStatus:
        status = self._status(state := next(self._states), brief)
        return with_site(status, state, site) if site else status

    def round(self, number: int) -> RunStatus:
        state = next(self._states)
        return one_round(self._status(state, brief=True), state, number)

    def _status(self, state: State, brief: bool) -> RunStatus:
        folder, now = self.folder, time.time()
        is_unattended = state.phase not in ("done", "failed") and folder.is_in_use() is False
        live = None if is_unattended else LiveFile.read(folder.live_file, now)
        attendance = Attendance(connected := state.clients.keys() - live.away if live else None)
        # Only the operator may read the invites.
        with suppress(PermissionError):
            attendance = folder.invite_list.attendance(connected)
        observed = live.observed if live else UNOBSERVED
        status = run_status(state, now, attendance, observed, self._histories[brief])
        if live:
            clients = tuple(c.model_copy(update={"connected": None}) for c in status.clients)
            return status.model_copy(update={"clients": clients})
        if is_unattended:
            alerts = tuple(alert for alert in status.alerts if alert.kind != "stalled")
            return status.model_copy(update=_UNATTENDED | {"alerts": alerts})
        return status
