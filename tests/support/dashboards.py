"""A dashboard in this process, and statuses that a test makes up for it."""

import contextlib
import http.client
import queue
import subprocess
from types import SimpleNamespace

from fedgant.cli.dashboard.report import ReportFinder
from fedgant.cli.dashboard.site import Site
from fedgant.cli.dashboard.watcher import Watcher
from fedgant.cli.dashboard.web import WebServer
from fedgant.common.documents.status import (
    MOST_NAMES_IN_BRIEF,
    ClientStatus,
    Progress,
    RoundSites,
    RoundStatus,
    RunStatus,
    Spread,
)
from fedgant.common.wire.network import Address
from support import REPOSITORY

HOSTILE = (
    "<img src=x onerror=alert(1)>",
    "\"'></a></table><script>alert(1)</script>",
    "a&client=b#c%20{{7*7}}",
    "W" * 100,
    "مستشفى",
)


def training(losses, rounds=3, **changes):
    """A brief status after some rounds, in each of which the clients had these losses."""
    names, ranked = tuple(losses), sorted(losses, key=losses.get)
    shown = names if len(names) <= MOST_NAMES_IN_BRIEF else ()
    spread = Spread(
        lowest=losses[ranked[0]],
        median=losses[ranked[len(ranked) // 2]],
        highest=losses[ranked[-1]],
        lowest_site=ranked[0],
        highest_site=ranked[-1],
        sites=len(names),
    )
    numbers = range(1, rounds + 1)
    fields = {
        "run_id": "run",
        "phase": "training",
        "view": "full",
        "total_clients": len(names),
        "total_rounds": 2000,
        "progress": Progress(label="Rounds", done=rounds, total=2000),
        "clients": [
            ClientStatus(name=name, samples=80, state="training", train_loss=loss, device="CPU")
            for name, loss in losses.items()
        ],
        "rounds": [
            RoundStatus(round=n, state="done", picked=shown, reported=shown, train_loss=0.8)
            for n in numbers
        ],
        "round_sites": [
            RoundSites(
                round=n,
                picked=len(names),
                reported=len(names),
                train_loss={name: losses[name] for name in shown},
                spread=spread,
            )
            for n in numbers
        ],
    }
    return RunStatus(**fields | changes)


class Script:
    """A source that gives whatever a test tells it to."""

    folder = None

    def __init__(self):
        self._updates = queue.Queue()
        self.watcher = Watcher(self)

    def tell(self, status, lost=""):
        earlier = self.watcher.snapshot
        self._updates.put(SimpleNamespace(status=status, lost=lost))
        self.watcher.after(earlier.version, 30)

    def refuse(self, error):
        earlier = self.watcher.snapshot
        self._updates.put(error)
        self.watcher.after(earlier.version, 30)

    def follow(self, patient):
        for update in iter(self._updates.get, None):
            if isinstance(update, Exception):
                raise update
            yield update

    def close(self):
        self._updates.put(None)


@contextlib.contextmanager
def dashboard(watcher, port=0, names=(), ends_with_run=False):
    site = Site(watcher, ReportFinder(watcher.source, None, None), ends_with_run)
    with WebServer(Address("127.0.0.1", port), names) as server, server.serving(site):
        yield server


def unpack_released(number):
    subprocess.check_call(
        ["tar", "-xf", REPOSITORY / f"tests/system/released/format-{number}.tar.xz"]
    )


def fetch(address, path="/", method="GET", **headers):
    """Gives the response, with its `text`."""
    connection = http.client.HTTPConnection(address.host, address.port, timeout=60)
    with contextlib.closing(connection):
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
    return response
