"""The rules of amendments, and what they do to a run's waits and to its report."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from fedgant.cli.output.suggestions import ways_on
from fedgant.common.config.schedule import scheduled_lr
from fedgant.common.config.settings import Settings, TrainingSettings
from fedgant.common.documents.report import encode_report
from fedgant.server.logic import events
from fedgant.server.logic.admission import Applicant, DataOffer, admit
from fedgant.server.logic.amendments import due_to_invites, problems_with
from fedgant.server.logic.attendance import UNKNOWN, Attendance
from fedgant.server.logic.refusal import RefusalError
from fedgant.server.logic.rounds import next_step
from fedgant.server.logic.state import Charter, State
from fedgant.server.logic.stored_files import files_needed
from fedgant.server.logic.tasks import screen_diff, task_for
from fedgant.server.logic.terms import terms_of
from fedgant.server.logic.waiting import deadline_from
from fedgant.server.report.build import build_report
from fedgant.server.report.record import make_record
from fedgant.server.report.sentences import sentence
from fedgant.server.scoring.participation import client_histories
from fedgant.server.scoring.warnings import notes_on_rounds
from support.states import after, auditioned, closed, joined, opened, plan_for, pushed

MASKED, PRIVATE = {"secure_aggregation": True}, {"epsilon": 3}
RETRAINED = {"method": "retraining", "evidence": "none"}


def amend(at=1, timeout=None, **federation):
    values = {f"federation.{key}": value for key, value in federation.items()}
    values |= {"audition.timeout": timeout} if timeout else {}
    return events.SettingsAmended(values=values, at=at)


def revoke(name, at=1):
    return events.ClientRevoked(name=name, at=at)


def run(names="abc", privacy=(), scoring=(), shards=(), most=100, **federation):
    settings = Settings(
        federation={"clients": 3, "rounds": 2, "round_timeout": 60} | federation,
        audition={"timeout": 600},
        privacy=dict(privacy),
        scoring={"evidence": "none"} | dict(scoring),
    )
    folds = settings.scoring.folds if settings.scoring.retrains else 0
    plan = plan_for(settings, retraining_folds=folds, **settings.private_tests)
    state = State.initial(
        Charter(settings=settings, plan=plan, initial_model="m0", shard_sizes=shards)
    )
    return after(state, *(joined(name).model_copy(update={"max_rounds": most}) for name in names))


def whole_round(number, names="abc", picked="abc"):
    return opened(picked), *(pushed(name, number) for name in names), *closed(f"m{number}")


IN_ROUND_2 = (*whole_round(1), opened())
OVER = (*whole_round(1), *whole_round(2))
TESTER = joined("c").model_copy(update={"evaluates": True})
TESTED = events.EvaluationOpened(final=False, at=0), events.EvaluationClosed(value=1, comparable=1)


@pytest.mark.parametrize(
    ("state", "event", "words"),
    [
        (run(privacy=MASKED, clients=5), amend(quorum=4), "so it decides privacy"),
        (run(privacy=MASKED, clients=5), amend(clients=4), "so it decides privacy"),
        (run(privacy=PRIVATE), amend(rounds=3), "noise is set for 2 rounds"),
        (run(privacy=PRIVATE, scoring=RETRAINED), amend(clients=4), "shared out its privacy"),
        (run(), amend(quorum=4), "4 is more than the 3 clients picked"),
        (run(), amend(quorum=0), "greater than 0"),
        (after(run(), revoke("c")), amend(quorum=3), "from the 2 seats not revoked"),
        (run(), amend(clients=2), "3 clients have joined"),
        (run("a", quorum=3), amend(clients=2), "3 is more than the 2 clients picked"),
        (run("a", per_round=3), amend(clients=2), "3 is more than the 2 clients;"),
        (run(shards=(9, 9, 9)), amend(clients=4), "split into 3 shards"),
        (run("a", scoring={"owners": {"o": ["x", "y"]}}), amend(clients=2), "seats for x and y"),
        (after(run(), *IN_ROUND_2), amend(rounds=1), "round 2 has begun"),
        (after(run(), opened(), events.RunStopped(last_round=1)), amend(rounds=3), "told to stop"),
        (run(most=0), amend(rounds=3), "a, b and c joined under a fedgant too old"),
        (run("a", most=4), amend(rounds=5), "--max-rounds is 4 at a"),
        (run(), amend(rounds=100_001), "less than or equal to 100000"),
        (after(run(), opened()), amend(timeout=5), "round 1 has begun"),
        (after(run(scoring=RETRAINED), *OVER), amend(rounds=3), "the rounds are over"),
        (after(run(scoring=RETRAINED), *OVER), amend(quorum=1), "the rounds are over"),
        (after(run(scoring=RETRAINED), *OVER), amend(clients=4), "the rounds are over"),
        (after(run(), *OVER), amend(round_timeout=9), "nothing can change any more"),
        (after(run(), *OVER), revoke("a"), "nothing can change any more"),
        (after(run("ab"), *OVER, TESTER), revoke("c"), "nothing can change any more"),
        (run(), amend(per_round=2), "only a new run can change it"),
        (run(), events.SettingsAmended(values={"scoring.base": 1}, at=0), "decides pay"),
        (run(), events.SettingsAmended(values={"privacy.epsilon": 9}, at=0), "decides privacy"),
        (run(), revoke("d"), "'d' has not joined the run. Its clients are a, b and c"),
    ],
)
def test_what_is_unsafe_is_refused(state, event, words):
    (problem,) = problems_with(state, event)
    assert words in problem


@pytest.mark.parametrize(
    ("state", "event"),
    [
        (run(privacy=MASKED), amend(rounds=3, round_timeout=5, timeout=5)),
        (run(privacy=PRIVATE, rounds=5), amend(rounds=3, quorum=1, clients=4)),
        (after(run(privacy=PRIVATE, rounds=5), amend(rounds=3)), amend(rounds=5)),
        (run("ab", quorum=3, shards=(9, 9, 9)), amend(clients=2, quorum=2)),
        (run(quorum=3), amend(quorum=None)),
        (after(run(most=0, rounds=5), *IN_ROUND_2), amend(rounds=2)),
        (after(run("ab"), joined("old"), revoke("old")), amend(rounds=100)),
        (after(run(scoring=RETRAINED), *OVER), amend(round_timeout=9)),
        (after(run(scoring=RETRAINED), *OVER), revoke("a")),
        (after(run("ab"), TESTER, *OVER, *TESTED), revoke("c")),
        (after(run(), opened(), events.RunFailed(reason="no quorum")), amend(quorum=1)),
    ],
)
def test_what_is_safe_is_taken_and_leaves_the_terms(state, event):
    assert problems_with(state, event) == []
    assert terms_of(after(state, event).charter) == terms_of(state.charter)


@pytest.mark.parametrize(
    ("changes", "deadline"),
    [
        ([(20, 100)], 100),
        ([(20, 5)], 25),
        ([(20, 50)], 60),
        ([(20, 30), (40, 20)], 50),
        ([(20, 30), (25, 5)], 30),
        ([(20, 5), (22, 60)], 60),
        ([(20, 5), (22, 10)], 25),
        ([(70, 5)], 60),
    ],
)
def test_an_open_rounds_deadline_moves_and_never_without_notice(changes, deadline):
    state = after(run(), opened(at=0), *(amend(at, round_timeout=new) for at, new in changes))
    assert next_step(state, 0).until == deadline
    moved = after(state, events.DeadlinesMoved(seconds=10, at=80))
    assert next_step(moved, 0).until == deadline + 10
    resumed = after(state, events.RunStarted(at=1000))
    assert next_step(resumed, 1000).until == 1000 + changes[-1][1]


def test_every_other_wait_gets_the_same_notice():
    joining = after(run("a"), amend(at=100, timeout=30, round_timeout=1))
    assert next_step(joining, 100).until == 130
    state = after(run(), opened(), amend(at=100, round_timeout=5))
    # A step of the retraining has a multiple of the timeout.
    assert deadline_from(state, 0, 5 * 4) == 120
    assert deadline_from(state, 200, 5) == 205


def test_a_lower_quorum_saves_a_round_and_cuts_nobody_off():
    state = after(run(quorum=3), opened(), pushed("a", 1), pushed("b", 1))
    assert isinstance(next_step(state, 61), events.RunFailed)
    state = after(state, amend(quorum=2))
    assert next_step(state, 59).reason == "c to report in round 1"
    assert next_step(state, 61) == events.RoundSealed()
    assert isinstance(next_step(after(state, amend(quorum=3)), 61), events.RunFailed)


def test_fewer_seats_start_round_1_and_more_take_a_newcomer():
    state, newcomer = run("ab"), Applicant("t", "d", DataOffer(80, "d", ""))
    assert "1 of 3 clients to join" in next_step(state, 1).reason
    state = after(state, amend(clients=2))
    assert next_step(state, 1) == opened("ab", at=1)
    with pytest.raises(RefusalError, match="already has its 2 clients"):
        admit(state, newcomer, UNKNOWN)
    assert admit(after(state, amend(clients=3)), newcomer, UNKNOWN).name == "d"


def test_the_planned_rounds_still_decide_the_audition_the_schedule_and_the_retraining():
    state = run(scoring={"evidence": "samples"})
    longer = after(state, amend(rounds=9, clients=4))
    assert task_for(longer, "a").max_epochs == task_for(state, "a").max_epochs == 4
    for schedule in ("linear", "cosine", "exponential"):
        training = TrainingSettings(lr=1, lr_schedule=schedule, final_lr=0.5)
        assert [scheduled_lr(training, n, 2) for n in (1, 2, 3, 9)] == [1, 0.5, 0.5, 0.5]
    assert scheduled_lr(training, 3, 1) == 1
    retrained = after(run(scoring=RETRAINED), amend(rounds=3), *OVER, *whole_round(3))
    assert retrained.bundle_rounds == 2
    assert sentence([*notes_on_rounds(retrained)][1]) == (
        "The shares were measured by training for the planned 2 rounds, and the joint model had 3."
    )


def test_an_added_round_keeps_what_it_needs():
    last = events.RoundClosed(model="m2", evaluation=None, server_state={"moments": "file"})
    state = after(run(), *IN_ROUND_2, pushed("a", 2), events.RoundSealed())
    assert "file" not in files_needed(after(state, last))
    state = after(state, amend(rounds=3), last)
    assert "file" in files_needed(state)
    assert next_step(state, 11) == opened(at=11)


def test_a_revoked_client_is_not_waited_for_and_is_known_by_name_ticket_or_data():
    state = after(run(clients=4), opened(), pushed("a", 1), pushed("b", 1), revoke("c"))
    attendance = Attendance(connected={"a", "b", "c"}).under(state)
    assert next_step(state, 2, attendance) == events.RoundSealed()
    assert screen_diff(state, "c", 1, "m0").outcome == "STALE"
    for ticket, name, data in [
        ("t", "c", "x"),
        ("c", None, "x"),
        ("t", "d", "c"),
        ("t", None, "c"),
    ]:
        with pytest.raises(RefusalError, match="seat of c has been revoked"):
            admit(state, Applicant(ticket, name, DataOffer(80, data, "")), attendance)
    assert admit(state, Applicant("t", "d", DataOffer(80, "x", "")), attendance).name == "d"


def test_the_record_follows_the_invites_of_clients_that_have_joined():
    state, invited = run("ab"), Attendance(expected=("a",), reserved={"a", "b", "never came"})
    assert [*due_to_invites(state, invited, 1)] == [revoke("b")]
    state = after(state, revoke("b"))
    assert [*due_to_invites(state, invited, 2)] == []
    again = replace(invited, expected=("a", "b"))
    assert [*due_to_invites(state, again, 3)] == [events.ClientReadmitted(name="b", at=3)]


def flags_of(state):
    codes = ("shut-out", "missed-shortened")
    return {
        history.name: [sentence(flag) for flag in history.flags if flag.code.startswith(codes)]
        for history in client_histories(state)
    }


def test_the_report_says_what_an_amendment_has_cost_each_client():
    state = run("abcd", clients=4, rounds=4, scoring={"evidence": "samples"})
    state = after(state, *auditioned("a"), *auditioned("b"), *auditioned("c"), amend(timeout=20))
    # b misses round 1 under the agreed time, and it is over when that is cut.
    state = after(state, *whole_round(1, "ac"), amend(round_timeout=5), revoke("c"))
    state = after(state, *whole_round(2, "a"), opened(), amend(round_timeout=90))
    state = after(state, events.ClientReadmitted(name="c", at=1), pushed("a", 3), *closed("m3"))
    assert flags_of(after(state, *whole_round(4, "ab"))) == {
        "a": [],
        "b": [
            "It missed rounds 2 and 3, for which the operator had cut the time from 1m to as "
            "little as 5s. Had it done those rounds, 75% of its contribution would count, and not "
            "25%. Ask the operator why before paying."
        ],
        "c": [
            "The operator shut it out in round 1, and later let it back in. Meanwhile it missed "
            "rounds 2 and 3. Had it done those rounds, 75% of its contribution would count, and "
            "not 25%. Ask the operator why before paying."
        ],
        "d": [
            "It was not ready for round 1, and the operator had cut the time to join from 10m to "
            "as little as 20s. Ask the operator why before paying."
        ],
    }


def test_a_diff_that_a_cut_deadline_has_made_late_is_flagged_and_an_unusable_one_is_not():
    unusable, late = (events.DiffRejected(name=name, round=1, reason="") for name in "bc")
    state = after(run(), opened(), amend(round_timeout=5), pushed("a", 1), unusable)
    flags = flags_of(after(state, *closed("m1"), late))
    assert (flags["b"], len(flags["c"])) == ([], 1)


def test_a_report_blames_no_amendment_that_gave_more_time():
    state = run(scoring={"evidence": "samples"})
    state = after(state, *auditioned("a"), amend(timeout=900, round_timeout=90))
    assert flags_of(after(state, *whole_round(1, "a"))) == {"a": [], "b": [], "c": []}


def test_a_client_that_misses_the_retraining_is_flagged_only_if_its_time_was_cut_then():
    def flagged(in_the_rounds, afterwards):
        solos = (events.SoloReceived(name=name, fold=0, file=name) for name in "abc")
        state = after(run(scoring=RETRAINED | {"folds": 1}), *solos, opened(), *in_the_rounds)
        state = after(state, *(pushed(name, 1) for name in "abc"), *closed("m1"), *whole_round(2))
        bundle = events.BundleOpened(fold=0, coalitions=(3,), clients=("a", "b"), file="bundle")
        state = after(state, events.RetrainingOpened(is_cheap=False, at=0), *afterwards, bundle)
        return {name: flags for name, flags in flags_of(state).items() if flags}

    cut, restored = amend(round_timeout=5), amend(round_timeout=60)
    assert flagged([cut, restored], []) == {}
    assert flagged([cut], []) == flagged([], [cut, restored])
    assert flagged([cut], []) == {
        "c": [
            "It missed some of the work that measures the shares, and the operator had cut the "
            "time for a round from 1m to as little as 5s. Ask the operator why before paying."
        ]
    }


def test_the_result_of_a_run_without_amendments_has_no_trace_of_them():
    """An earlier release refuses a record that lists a field that it does not know."""

    def written(*history):
        charter = run("").charter
        record = make_record(charter, [joined("a"), *history], charter.settings.scoring, True, None)
        report = build_report(record, None, record.score(None, {}), {})
        return record.model_dump_json() + encode_report(report).decode()

    assert "amendments" in written(amend(quorum=1))
    assert not re.search("amend|max_rounds", written())


@pytest.mark.parametrize(
    ("state", "commands"),
    [
        (
            run("a"),
            ["amend run --set federation.quorum=1", "amend run --set audition.timeout=1200"],
        ),
        (
            after(run(["a", "-b", "c"]), revoke("c"), opened(["a", "-b", "c"]), pushed("a", 1)),
            [
                "amend run --set federation.quorum=1",
                "revoke run -- -b",
                "amend run --set federation.round_timeout=120",
            ],
        ),
        (after(run(privacy=MASKED), opened()), ["amend run --set federation.round_timeout=120"]),
        (after(run(), opened(), pushed("a", 1), events.RoundSealed()), []),
    ],
)
def test_a_failed_run_is_told_only_the_commands_that_can_help(state, commands):
    ways = ways_on(Path("run"), state, UNKNOWN.under(state))
    assert [way.partition(": fedgant ")[2] for way in ways] == commands


def test_released_words_for_amendments_stay():
    """`verify` accepts only words that it knows."""
    changes = amend(quorum=2, round_timeout=7200, timeout=5, clients=4, rounds=1)
    state = after(run(), changes, opened(), revoke("a"), events.ClientReadmitted(name="a", at=1))
    state = after(state, *(amend(quorum=quorum) for quorum in (None, 1, 2)))
    assert sentence(next(notes_on_rounds(state))) == (
        "This run was changed after it had begun. Before round 1, the operator changed the quorum "
        "from a majority to 2, raised the time for a round from 1m to 2h, lowered the time to join "
        "from 10m to 5s, raised the number of seats from 3 to 4 and lowered the number of rounds "
        "from 2 to 1. In round 1, the operator shut out a. In round 1, the operator let a back in. "
        "In round 1, the operator changed the quorum from 2 to a majority. In round 1, the "
        "operator changed the quorum from a majority to 1. The report lists 1 more."
    )
