from fedgant.common.wire.status import from_message, to_message
from fedgant.server.logic import events
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.status import run_status
from support.states import after, auditioned, closed, joined, new_run, opened, pushed

STATE = after(
    new_run("samples", rounds=4),
    joined("a", samples=300),
    joined("b", samples=100),
    joined("c"),
    *auditioned("a"),
    opened(at=0),
    pushed("a", 1, losses=(9.0, 1.0), accuracy=0.5),
    pushed("b", 1, losses=(9.0, 3.0), accuracy=1.0),
    events.DiffRejected(name="c", round=1, reason="NaN"),
    *closed("m1", at=10),
    opened(at=10),
    pushed("b", 2),
)


def test_a_round_gives_who_took_part_and_means_weighted_by_samples():
    first = run_status(STATE, 14).rounds[0]
    assert (first.picked, first.reported) == (("a", "b", "c"), ("a", "b"))
    assert [(r.name, r.reason) for r in first.rejected] == [("c", "NaN")]
    assert (first.train_loss, first.client_accuracy) == (1.5, 0.625)
    assert (first.duration, first.bytes_up, first.accuracy) == (10, 20, None)


def test_status_says_what_the_run_waits_for_and_for_how_long():
    status = run_status(STATE, 14)
    assert status.waiting_for == "a and c to report in round 2"
    assert status.progress.seconds_left == 3 * 10 - 4
    assert [client.audition for client in status.clients] == ["done", "missed", "missed"]


def test_status_survives_the_wire():
    status = run_status(STATE, 14, Attendance({"a"}))
    assert from_message(to_message(status)) == status
