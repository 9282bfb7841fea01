from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgant.server.logic import events
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.rounds import Aggregate, Score, Wait, next_step, pick_clients
from fedgant.server.logic.stored_files import files_needed
from support.states import after, auditioned, closed, in_round_one, joined, new_run, opened, pushed


def test_round_one_waits_for_every_client_and_audition():
    state = after(new_run("samples"), joined("a"), joined("b"), *auditioned("a"))
    assert next_step(state, 5) == Wait("1 of 3 clients to join, and for b to audition", until=600)
    state = after(state, joined("c"), *auditioned("b"), *auditioned("c"))
    assert next_step(state, 5) == opened("abc", at=5)


def test_an_audition_needs_its_histogram_and_samples_too():
    state = after(new_run("samples", clients=1), joined("a"), pushed("a", events.AUDITION))
    assert next_step(state, 0) == Wait("a to audition", until=600)


def test_at_the_audition_deadline_a_quorum_starts_and_fewer_fail():
    one = after(new_run("samples"), joined("a"))
    assert "1 of 3 clients joined within audition.timeout (10m)" in next_step(one, 600).reason
    assert next_step(after(one, joined("b")), 600) == opened("ab", at=600)


def test_a_round_is_sealed_when_all_have_reported_and_not_before():
    state = after(in_round_one(), pushed("a", 1), pushed("b", 1))
    assert next_step(state, 59) == Wait("c to report in round 1", until=60)
    assert next_step(after(state, pushed("c", 1)), 1) == events.RoundSealed()


def test_at_the_deadline_a_quorum_carries_the_round_and_fewer_fail():
    one = after(in_round_one(), pushed("a", 1))
    assert next_step(one, 60).reason == (
        "Round 1 has 1 usable diff, and its quorum is 2.\n"
        "  b and c: nothing within federation.round_timeout (1m)"
    )
    assert next_step(after(one, pushed("b", 1)), 60) == events.RoundSealed()
    assert next_step(after(in_round_one(quorum=1), pushed("a", 1)), 60) == events.RoundSealed()


def test_a_rejected_client_is_not_waited_for():
    rejected = events.DiffRejected(name="c", round=1, reason="NaN")
    state = after(in_round_one(), pushed("a", 1), pushed("b", 1), rejected)
    assert next_step(state, 1) == events.RoundSealed()


def test_a_run_goes_through_its_phases():
    state = after(in_round_one(), pushed("a", 1), events.RoundSealed())
    assert next_step(state, 1) == Aggregate(state.rounds[0])
    state = after(state, *closed("m1"))
    assert (state.phase, next_step(state, 11)) == ("training", opened(at=11))
    state = after(state, opened(), *closed("m2"))
    assert (state.phase, state.model, next_step(state, 0)) == ("scoring", "m2", Score())
    state = after(state, events.RunScored())
    assert (state.phase, next_step(state, 0)) == ("done", None)


def test_a_resume_restarts_the_deadline_and_keeps_the_diffs():
    failed = after(
        in_round_one(),
        pushed("a", 1),
        events.DiffRejected(name="b", round=1, reason="NaN"),
        events.RunFailed(reason="no quorum"),
    )
    assert (failed.phase, next_step(failed, 0)) == ("failed", None)
    resumed = after(failed, events.RunStarted(at=1000))
    assert next_step(resumed, 1001) == Wait("b and c to report in round 1", until=1060)


@pytest.mark.parametrize("seconds", [10, 7200, -7200])
def test_every_deadline_moves_with_the_coordinators_absence_or_clock(seconds):
    moved = events.DeadlinesMoved(seconds=seconds, at=seconds)
    assert next_step(after(new_run(), moved), seconds).until == 600 + seconds
    state = after(in_round_one(clients=4), joined("d"), events.StandInsPicked(picked=["d"], at=5))
    assert next_step(after(state, moved), seconds).until == 65 + seconds
    assert after(state, moved, *closed("m1", at=seconds + 9)).rounds[0].duration == 9


def test_a_resume_after_the_clock_was_set_back_restarts_a_stand_ins_deadline_too():
    state = after(in_round_one(clients=4), joined("d"), events.StandInsPicked(picked=["d"], at=5))
    assert next_step(after(state, events.RunStarted(at=-7200)), -7200).until == -7140


def test_after_a_long_absence_clients_have_a_minute_to_come_back():
    state = after(in_round_one(round_timeout=600), pushed("a", 1), pushed("b", 1), *closed("m1"))
    state = after(state, opened(), pushed("a", 2), pushed("b", 2))
    # It went away a second before the deadline, and c has missed its last turn.
    state, nobody = after(state, events.DeadlinesMoved(seconds=1000, at=1599)), Attendance(set())
    assert next_step(state, 1658, nobody) == Wait("c (not connected) to report in round 2", 1659)
    assert next_step(state, 1659, nobody) == events.RoundSealed()


def test_a_coordinator_that_is_away_again_and_again_still_ends_its_round():
    state, now = after(in_round_one(), pushed("a", 1), pushed("b", 1)), 0
    # It serves for 30 seconds at a time. The round has 60, and the clients 60 to reconnect.
    for _ in range(4):
        assert isinstance(next_step(state, now), Wait)
        now += 30 + 25
        state = after(state, events.DeadlinesMoved(seconds=25, at=now))
    assert next_step(state, now) == events.RoundSealed()


@given(st.permutations("abcdefg"), st.integers(1, 7), st.integers(0, 99), st.integers(1, 99))
def test_picks_do_not_depend_on_the_order_of_arrival(names, count, seed, number):
    picked = pick_clients(names, count, seed, number)
    assert picked == pick_clients("abcdefg", count, seed, number)
    assert len(set(picked)) == count


def test_picks_are_fair_over_many_rounds():
    times = Counter(name for n in range(1000) for name in pick_clients("abcde", 2, 0, n))
    assert all(350 < times[name] < 450 for name in "abcde")


def test_per_round_limits_the_picks():
    state = after(new_run(per_round=2), *map(joined, "abc"))
    assert next_step(state, 0).picked == pick_clients("abc", 2, seed=0, round_number=1)


def test_only_each_clients_last_diff_and_its_base_are_kept():
    state = after(new_run("samples", rounds=9), joined("a"), joined("b"), *auditioned("a"))
    state = after(state, opened("ab"), pushed("a", 1), pushed("b", 1), *closed("m1"))
    for number in (2, 3, 4):
        state = after(state, opened("a"), pushed("a", number), *closed(f"m{number}"))
    assert files_needed(state) == {"m0", "m3", "m4", "a0", "a-samples", "a4", "b1"}
