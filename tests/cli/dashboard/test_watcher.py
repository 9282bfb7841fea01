import contextlib

from fedgant.cli.dashboard import watcher
from fedgant.cli.following import Source
from fedgant.common.errors import InputError, UnreachableError
from support.dashboards import training

STATUS = training({"north": 1.0})


class Expiring(Source):
    """Its invite expires, and then its coordinator goes away."""

    now = round = None
    has_expired = False

    def statuses(self, brief):
        if self.has_expired:
            raise UnreachableError("Lost.")
        self.has_expired = True
        yield STATUS
        raise InputError("Expired.")


def test_the_run_stays_on_the_page_through_a_refusal_and_then_an_outage(monkeypatch):
    monkeypatch.setattr(watcher, "_REFUSED_SECONDS", 0)
    with contextlib.closing(watcher.Watcher(Expiring())) as watching:
        assert next(now for now in watching.snapshots() if now.lost).status == STATUS
