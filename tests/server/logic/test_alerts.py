from datetime import UTC, datetime, timedelta

import pytest

from fedgant.common.expiry import Expiry
from fedgant.server.logic import events
from fedgant.server.logic.alerts import KINDS
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.observations import Contact, Disk, Observations
from fedgant.server.logic.status import run_status
from fedgant.server.logic.status_views import for_member
from support import REPOSITORY
from support.states import after, closed, in_round_one, opened, pushed, trained

GB = 10**9
IN_ROUND_3 = after(trained({"a": 1, "b": 1, "c": 1}, quorum=2, round_timeout=600), opened(at=20))


def alerts(state=IN_ROUND_3, now=25, connected="abc", disk=None, **contacts):
    status = run_status(state, now, Attendance(set(connected)), Observations(contacts, disk))
    return {alert.kind: alert.clients for alert in status.alerts}


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ((1.7, 0.00004), {"high-loss": ("a",), "low-loss": ("b",)}),
        ((0.05, 0.07, 1.1), {"high-loss": ("c",)}),
        ((0.9, 0.00004, 1.1), {"low-loss": ("b",)}),
        # The demo's two sites, a site with few classes, and a run that has converged.
        ((0.5, 0.04), {}),
        ((1.9, 0.02, 1.6), {}),
        ((0.2, 0.00001, 0.003), {}),
        ((2.3,), {}),
        ((-5, 3), {}),
    ],
)
def test_a_loss_far_from_the_others_is_named_and_an_ordinary_one_is_not(losses, expected):
    assert alerts(trained(dict(zip("abc", losses, strict=False)))) == expected


def test_a_far_loss_is_no_warning_in_round_1_and_lapses_with_its_cause():
    assert alerts(trained({"a": 1.7, "b": 0.01}, rounds_done=1)) == {}
    state = after(trained({"a": 1.7, "b": 0.01}), opened("ab"), pushed("a", 3), pushed("b", 3))
    assert alerts(state) == {"high-loss": ("a",)}
    assert alerts(after(state, *closed("m3"))) == {}


def test_a_client_is_lost_only_after_the_time_that_a_restart_takes():
    assert alerts(connected="ab", c=Contact(at=10)) == {}
    assert alerts(now=35, connected="ab", c=Contact(at=10)) == {"lost": ("c",)}
    # It has not been heard from since the coordinator started.
    assert alerts(now=75, connected="ab") == {}
    assert "lost" in alerts(now=95, connected="ab")


def test_the_quorum_is_at_risk_unless_the_lost_have_reported():
    gone = {"now": 35, "connected": "a", "b": Contact(at=10), "c": Contact(at=10)}
    assert alerts(**gone) == {"quorum": (), "lost": ("b", "c")}
    assert alerts(after(IN_ROUND_3, pushed("b", 3)), **gone) == {"lost": ("b", "c")}


def test_a_client_is_slow_once_it_will_clearly_miss_the_deadline():
    def ending_at(end):
        return Contact(25, "training", progress=0.1, ends_at=end)

    assert alerts(a=ending_at(600), b=ending_at(650), c=ending_at(900)) == {"slow": ("c",)}


def test_a_round_stalls_against_the_recent_ones():
    assert alerts(now=20 + 69) == {}
    assert alerts(now=20 + 71) == {"stalled": ()}
    only_c = after(IN_ROUND_3, pushed("a", 3), pushed("b", 3))
    assert alerts(only_c, now=200, c=Contact(200, ends_at=300)) == {}
    assert alerts(only_c, now=200, c=Contact(200, "uploading", progress=0.5)) == {}
    assert alerts(only_c, now=400, c=Contact(400, ends_at=300)) == {"stalled": ()}
    assert alerts(in_round_one(round_timeout=9000), now=8000) == {}


def test_a_client_that_a_round_closed_without_is_named_until_it_reports_again():
    state = after(IN_ROUND_3, pushed("a", 3), pushed("b", 3), *closed("m3", 30), opened(at=30))
    assert alerts(state, now=31) == {"left-out": ("c",)}
    assert alerts(after(state, pushed("c", 4)), now=31) == {}


@pytest.mark.parametrize(
    ("free", "size", "is_low"),
    [(0.09, 1, True), (0.5, 1, False), (4, 100, True), (6, 100, False), (40, 4000, False)],
)
def test_a_disk_is_low_by_its_own_size(free, size, is_low):
    assert ("disk" in alerts(disk=Disk(int(free * GB), size * GB))) == is_low


def test_a_run_that_is_over_keeps_only_the_warnings_on_its_losses():
    failed = after(trained({"a": 1.7, "b": 0.01}), events.RunFailed(reason="why"))
    assert alerts(failed, 999, "", Disk(1, GB)) == {"high-loss": ("a",)}


def test_a_member_is_warned_of_itself_and_of_what_all_can_see():
    state = after(trained({"a": 1.7, "b": 0.0625, "c": 0.0625}, quorum=3), opened(at=20))
    soon = Expiry.of(datetime.now(UTC) + timedelta(days=1))
    attendance = Attendance({"a", "b"}, tuple("abc"), set("abc"), expiries={"b": soon})
    contacts = {"b": Contact(50, "training", progress=0.1, ends_at=900), "c": Contact(0)}
    status = run_status(state, 50, attendance, Observations(contacts, Disk(1, GB)))
    assert "a (1.7) is far above that of the rest (median 0.0625)" in status.alerts[-1].text

    a, b = (for_member(status, name) for name in "ab")
    assert [alert.kind for alert in a.alerts] == ["quorum", "lost", "high-loss"]
    assert [alert.kind for alert in b.alerts] == ["quorum", "lost", "slow", "invite"]
    assert "0.0625" not in a.model_dump_json()


def test_each_kind_is_documented():
    page = (REPOSITORY / "docs" / "monitoring.md").read_text()
    assert [kind for kind in KINDS if f"\n| `{kind}` |" not in page] == []
