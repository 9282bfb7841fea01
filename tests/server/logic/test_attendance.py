"""Clients that are late, absent or revoked, and a run that is told to stop."""

from pathlib import Path

import pytest

from fedgant.common.wire.network import Address
from fedgant.server.access.invites import invite, revoke
from fedgant.server.logic import events
from fedgant.server.logic.admission import Applicant, Contested, admit
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.early_stopping import early_stop
from fedgant.server.logic.refusal import RefusalError
from fedgant.server.logic.rounds import Score, Wait, next_step
from fedgant.server.storage.folders import RunFolder
from support.states import after, auditioned, closed, in_round_one, joined, new_run, opened, pushed

WITHOUT_C = Attendance(connected={"a", "b"})
C_REVOKED = Attendance({"a", "b"}, expected=("a", "b"), reserved={"a", "b", "c"})
SHARDS = new_run(shard_sizes=(10, 20, 30))


def two_report(state, number):
    return after(state, pushed("a", number), pushed("b", number))


def test_a_client_that_never_returns_costs_one_deadline():
    first = two_report(in_round_one(), 1)
    assert next_step(first, 0, WITHOUT_C) == Wait("c (not connected) to report in round 1", 60)
    second = after(first, *closed("m1"), opened())
    assert "c (not connected)" in next_step(second, 0, WITHOUT_C).reason
    assert next_step(two_report(second, 2), 0, WITHOUT_C) == events.RoundSealed()
    is_back = Attendance({"a", "b", "c"})
    assert next_step(two_report(second, 2), 0, is_back) == Wait("c to report in round 2", 60)
    is_cut_off = Attendance({"a", "b"}, transferring={"c"})
    assert "c (not connected)" in next_step(two_report(second, 2), 0, is_cut_off).reason


def test_a_revoked_client_is_waited_for_only_without_a_quorum():
    assert next_step(two_report(in_round_one(), 1), 0, C_REVOKED) == events.RoundSealed()
    state = two_report(in_round_one(quorum=3), 1)
    assert next_step(state, 0, C_REVOKED).reason == "c (revoked) to report in round 1"
    state = after(new_run("samples"), *map(joined, "abc"), *auditioned("a"), *auditioned("b"))
    assert isinstance(next_step(state, 0, C_REVOKED), events.RoundOpened)


def test_the_default_quorum_is_a_majority_of_those_who_are_not_revoked():
    state = after(new_run(clients=2), *map(joined, "ac"), opened("ac"), pushed("a", 1))
    assert next_step(state, 0, C_REVOKED) == events.RoundSealed()


def test_a_round_that_cannot_reach_its_quorum_gets_stand_ins():
    state = after(new_run(per_round=2), *map(joined, "abc"), opened("ac"), pushed("a", 1))
    assert next_step(state, 5, C_REVOKED) == events.StandInsPicked(picked=["b"], at=5)
    assert isinstance(next_step(state, 59, WITHOUT_C), Wait)
    assert isinstance(next_step(state, 60, Attendance({"a"})), events.RunFailed)
    state = after(state, next_step(state, 60, WITHOUT_C))
    assert (state.open_round.picked, next_step(state, 60, WITHOUT_C).until) == (
        ("a", "b", "c"),
        120,
    )
    state = after(state, pushed("b", 1), *closed("m1"), opened("ac", at=200))
    assert next_step(state, 200, WITHOUT_C).picked == ("b",)


def test_a_revoked_client_gets_no_seat():
    with pytest.raises(RefusalError, match="has been revoked"):
        admit(SHARDS, Applicant("ticket", "c", None), C_REVOKED)


def test_status_names_the_invited_who_have_not_come():
    step = next_step(after(new_run(), joined("a")), 0, C_REVOKED)
    assert step.reason == "2 of 3 clients to join (invited: b)"


def seat(state, *names):
    for name in names:
        attendance = Attendance(set(state.clients), ("x", "y"), {"x", "y"})
        state = after(state, admit(state, Applicant(f"ticket {name}", name, None), attendance))
    return state


@pytest.mark.parametrize("order", [(None, "x", "y"), ("y", "x", None), ("y", None, "x")])
def test_an_invited_clients_shard_does_not_depend_on_when_it_arrives(order):
    shards = {client.name: client.shard for client in seat(SHARDS, *order).clients.values()}
    assert shards == {"shard-1": 0, "x": 1, "y": 2}


def test_seats_are_kept_for_the_invited_and_never_taken_over():
    with pytest.raises(RefusalError, match="counting the seats kept for x and y"):
        seat(SHARDS, None, "stranger")
    full, only_a_replica_lives = (
        seat(SHARDS, None, "x", "y"),
        Attendance({"shard-1"}, ("x", "y"), {"x", "y"}),
    )
    assert isinstance(admit(full, Applicant("new", None, None), only_a_replica_lives), Contested)


def test_in_mid_run_a_new_lessee_replaces_a_dead_one_before_it_takes_a_free_seat():
    state = after(seat(SHARDS, None), opened(["shard-1"]))
    assert admit(state, Applicant("new", None, None), Attendance(set())).name == "shard-1"


def test_a_stopped_run_finishes_its_round_and_is_scored():
    state = in_round_one(rounds=9)
    state = after(state, early_stop(state))
    assert (state.total_rounds, early_stop(state)) == (1, None)
    assert isinstance(next_step(state, 0), Wait)
    assert next_step(after(two_report(state, 1), *closed("m1")), 0) == Score()


def test_a_stopped_run_goes_without_a_round_that_fails():
    second = after(two_report(in_round_one(rounds=9), 1), *closed("m1"), opened(), pushed("a", 2))
    told_first = after(second, early_stop(second))
    failed_first = after(second, next_step(second, 60))
    for state in (
        after(told_first, next_step(told_first, 60)),
        after(failed_first, early_stop(failed_first)),
    ):
        assert (state.phase, len(state.rounds), state.model) == ("scoring", 1, "m1")


def test_there_is_nothing_to_stop_before_round_one():
    assert early_stop(new_run()) is None
    assert early_stop(after(in_round_one(), events.RunFailed(reason="no quorum"))) is None


def test_a_stand_in_does_not_give_the_absent_a_second_deadline():
    state = after(new_run(per_round=2), *map(joined, "abc"), opened("ac"), pushed("a", 1))
    state = after(state, next_step(state, 60, WITHOUT_C))
    assert next_step(state, 61, WITHOUT_C) == Wait("b to report in round 1", 120)
    for attendance in (WITHOUT_C, Attendance({"a", "b", "c"})):
        assert next_step(after(state, pushed("b", 1)), 62, attendance) == events.RoundSealed()


def test_a_client_within_its_own_deadline_is_waited_for_beside_a_stand_in():
    state = after(new_run(clients=4, per_round=3), *map(joined, "abcd"), opened())
    state = after(state, events.StandInsPicked(picked=["d"], at=30), pushed("a", 1), pushed("d", 1))
    assert next_step(state, 59) == Wait("b and c to report in round 1", 60)
    assert next_step(state, 60) == events.RoundSealed()


def invited(*changes):
    """A name alone is invited, and one after a minus is revoked."""
    folder = RunFolder(Path("run"))
    for index, change in enumerate(changes):
        if change.startswith("-"):
            revoke(folder, change[1:])
        else:
            role = "watcher" if change == "w" else "client"
            invite(folder, change, role, Address("localhost", 7), Path(str(index)), None)
    return folder.invite_list.attendance({"a", "b"})


@pytest.mark.parametrize(("seats", "changes"), [(3, "a b c -c"), (4, "c d a b -c -d")])
def test_the_run_goes_on_without_the_revoked_who_never_came(seats, changes):
    attendance = invited(*changes.split())
    state = after(new_run("samples", clients=seats), *map(joined, "ab"), *auditioned("a"))
    assert next_step(state, 0, attendance).reason == "b to audition"
    state = after(state, *auditioned("b"))
    assert next_step(state, 0, attendance) == opened("ab")
    assert next_step(two_report(after(state, opened("ab")), 1), 0, attendance) == (
        events.RoundSealed()
    )


@pytest.mark.parametrize("changes", ["a typo -typo b", "a b c -c c", "a b c -c d", "a b w -w"])
def test_an_invite_that_is_replaced_or_a_watchers_gives_up_no_seat(changes):
    step = next_step(after(new_run(), *map(joined, "ab")), 0, invited(*changes.split()))
    assert step.reason.startswith("1 of 3 clients to join")


def test_revoking_too_many_for_a_set_quorum_is_said_at_once():
    state, attendance = after(new_run(quorum=3), *map(joined, "ab")), invited("a", "b", "c", "-c")
    assert next_step(state, 0, attendance).reason == "1 new invite, since the quorum is 3"
    assert "a round needs 3" in next_step(state, 600, attendance).reason


@pytest.mark.parametrize(
    ("seats", "members", "changes"),
    [(4, "ab", "a b c d -c -d e f"), (5, "abc", "a b c d e -c")],
)
def test_a_seat_that_is_kept_for_a_newcomer_fails_no_round(seats, members, changes):
    state = two_report(after(new_run(clients=seats), *map(joined, members), opened(members)), 1)
    assert next_step(state, 0, invited(*changes.split())) == events.RoundSealed()
