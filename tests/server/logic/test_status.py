from fedgant.common.wire.status import from_message, to_message
from fedgant.server.logic import events
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.observations import Contact, Observations
from fedgant.server.logic.status import History, run_status
from support.states import (
    after,
    auditioned,
    closed,
    in_round_one,
    joined,
    new_run,
    opened,
    pushed,
    trained,
)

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
    assert (status.awaited, status.awaited_to) == (("a", "c"), "report in round 2")
    assert status.time_left == "about 26s, and then the scoring"
    assert status.progress.seconds_left == 3 * 10 - 4
    assert [client.audition for client in status.clients] == ["done", "missed", "missed"]


def test_status_survives_the_wire():
    status = run_status(STATE, 14, Attendance({"a"}))
    assert from_message(to_message(status)) == status


def test_the_time_left_in_round_1_needs_the_progress_of_every_awaited_client():
    def left(**ends):
        contacts = {name: Contact(10, ends_at=end) for name, end in ends.items()}
        state = after(in_round_one(rounds=3), pushed("a", 1))
        return run_status(state, 10, observed=Observations(contacts)).seconds_left

    assert (left(), left(b=30), left(b=30, c=40)) == (None, None, 30 + 2 * 40)
    assert left(b=30, c=500) == 50 + 2 * 60


def test_a_lost_client_adds_one_deadline_to_the_time_left():
    state = after(trained(dict.fromkeys("abc", 1), patience=3), opened(at=20), pushed("a", 3))
    status = run_status(state, 45, Attendance({"a", "b"}), Observations({"c": Contact(20)}))
    assert (status.seconds_left, status.time_left) == (35 + 7 * 10, "up to 1m 45s")
    assert run_status(after(state, pushed("b", 3), *closed("m3", 80)), 80).seconds_left == 7 * 10


def test_so_does_one_that_the_tests_of_a_rounds_model_wait_for():
    testing = joined("c").model_copy(update={"evaluates": True})
    asked = events.EvaluationOpened(final=False, at=20)
    state = after(trained(dict.fromkeys("abc", 1)), testing, asked)
    status = run_status(state, 45, Attendance({"a", "b"}), Observations({"c": Contact(20)}))
    assert status.seconds_left == 35 + 8 * 10


def test_a_round_that_was_resumed_is_no_measure_of_the_others():
    def resumed_near_its_end(state, number):
        pushes = (pushed(name, number) for name in "abc")
        return after(state, *pushes, events.RunStarted(at=900), *closed("m", 901))

    assert run_status(resumed_near_its_end(in_round_one(), 1), 901).seconds_left is None
    later = resumed_near_its_end(after(trained(dict.fromkeys("abc", 1)), opened(at=20)), 3)
    assert run_status(later, 901).seconds_left == 7 * 10


def test_a_history_gives_what_a_fresh_status_does_even_when_a_round_is_dropped():
    history = History()
    steps = opened("ab"), pushed("a", 3), events.RunStopped(last_round=2)
    for state in (after(trained({"a": 1.7, "b": 0.01}), *steps[:count]) for count in range(4)):
        assert run_status(state, 21, history=history) == run_status(state, 21)
