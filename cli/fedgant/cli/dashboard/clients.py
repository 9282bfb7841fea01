"""The table of clients: its columns, and the rows that a reader has asked for."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedgant.cli.dashboard.view import Page, View
from fedgant.common.documents.status import ClientStatus, RunStatus
from fedgant.common.names import natural_order
from fedgant.server.presentation.page.charts import AttendanceChart, attendance

PAGE_SIZE = 25
_RECENT_ROUNDS = 12
_AT_THE_END = {"state": "", "connected": None, "last_contact": None}
AWAITED = "awaited"
"""Chosen like a state, although a client is awaited in any of them."""


def state_of(client: ClientStatus) -> str:
    """A coordinator of an earlier release tells only whether a client is connected."""
    if client.state or client.revoked:
        return client.state or "revoked"
    return {True: "connected", False: "away", None: ""}[client.connected]


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    value: Callable[[ClientStatus], Any]
    """What it is sorted by. None is unknown, and comes last either way."""
    is_figure: bool = True


_COLUMNS = (
    Column("name", "Client", lambda c: natural_order(c.name), is_figure=False),
    Column("state", "State", lambda c: state_of(c) or None, is_figure=False),
    Column("progress", "Progress", lambda c: c.task_progress),
    Column("device", "Device", lambda c: c.device, is_figure=False),
    Column("speed", "Speed", lambda c: c.images_per_second),
    Column("images", "Images", lambda c: c.samples),
    Column("loss", "Loss", lambda c: c.train_loss),
    Column("contact", "Last contact", lambda c: c.last_contact),
)


@dataclass(frozen=True)
class ClientTable:
    columns: list[Column]
    page: Page[ClientStatus]
    counts: dict[str, int]
    """Of the clients in each state."""
    awaited: set[str]
    recent: AttendanceChart | None
    """For the rows of the page. A crowd's status does not say who took part."""

    @classmethod
    def of(cls, status: RunStatus, view: View) -> "ClientTable":
        if status.phase == "done":
            # Nothing is asked after the end, so the last that was heard would stand for ever.
            clients = tuple(client.model_copy(update=_AT_THE_END) for client in status.clients)
            status = status.model_copy(update={"clients": clients, "awaited": ()})
        awaited = set(status.awaited)
        wanted = view.find.strip().casefold()
        rows = [
            client
            for client in status.clients
            if wanted in client.name.casefold() or wanted in (client.device or "").casefold()
            if view.state in ("", state_of(client), AWAITED if client.name in awaited else "")
        ]
        for column in _COLUMNS:
            if column.key == view.sort.removeprefix("-"):
                known = [row for row in rows if column.value(row) is not None]
                known.sort(key=column.value, reverse=view.sort.startswith("-"))
                rows = known + [row for row in rows if column.value(row) is None]
        page = Page.of(rows, view.page, PAGE_SIZE)
        counts = {AWAITED: sum(client.name in awaited for client in status.clients)}
        counts |= sorted(Counter(filter(None, map(state_of, status.clients))).items())
        recent = [r for r in status.rounds[-_RECENT_ROUNDS - 1 :] if r.state != "training"]
        recent = recent[-_RECENT_ROUNDS:]
        has_names = recent and all(round_.picked for round_ in recent)
        return cls(
            [column for column in _COLUMNS if _is_shown(column, status)],
            page,
            {state: count for state, count in counts.items() if count or state == view.state},
            awaited,
            attendance(recent, [client.name for client in page.items]) if has_names else None,
        )


def _is_shown(column: Column, status: RunStatus) -> bool:
    """A column of progress stays between tasks, so that the others do not move."""
    if column.key == "progress":
        return bool(status.view) and not (status.is_over or status.unattended)
    return any(column.value(client) is not None for client in status.clients)
