"""The steps of the retraining, as clients come and go."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fedgant.common.documents.receipt import Receipt
from fedgant.server.audit.history import history_problems
from fedgant.server.audit.receipts import is_replaced
from fedgant.server.audit.trust import gaps_in_retraining
from fedgant.server.logic import events, retraining
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.early_stopping import early_stop
from fedgant.server.logic.rounds import Score, Wait, next_step
from fedgant.server.logic.tasks import task_for
from support.states import after, closed, joined, new_run, opened, pushed

NOBODY = Attendance(set(), long_away={"a", "b", "c"})


def only(names):
    return Attendance({*names}, long_away={*"abc"} - {*names})


class Run:
    """A run whose one round is over, with so many models to a bundle."""

    def __init__(self, capacity=8, folds=2, before=()):
        state = new_run(rounds=1)
        scoring = state.settings.scoring.model_copy(update={"method": "retraining", "folds": folds})
        settings = state.settings.model_copy(update={"scoring": scoring})
        self.state = replace(state, charter=state.charter.model_copy(update={"settings": settings}))
        self.capacity, self.history = capacity, []
        self.record(*map(joined, "abc"))
        for name in "abc":
            self.record(*(solo(name, fold) for fold in range(folds)))
        self.record(opened(), *before, *(pushed(name, 1) for name in "abc"), *closed("m1"))
        self.record(events.RetrainingOpened(is_cheap=False, at=0))

    def record(self, *history):
        self.state = after(self.state, *history)
        self.history += history

    def step(self, attendance, now=0):
        """Those that are connected answer, and the coordinator takes one step."""
        for name in sorted(attendance.connected):
            if task_for(self.state, name).bundle:
                self.record(events.BundleAnswered(name=name, file=name))
        match step := next_step(self.state, now, attendance):
            case retraining.OpenBundle(fold, coalitions, clients):
                masks = coalitions[: self.capacity]
                self.record(
                    events.BundleOpened(fold=fold, coalitions=masks, clients=clients, file="f")
                )
            case retraining.AverageBundle(bundle):
                absent = bundle.clients - bundle.files.keys()
                lost = [s for s, names in bundle.slots.items() if names[1:] and absent & {*names}]
                self.record(events.BundleAveraged(file="g", lost=lost))
            case events.Record():
                self.record(step)
        return step

    def finish(self, attendance):
        assert any(self.step(attendance) == Score() for _ in range(200))
        return self

    def measured(self):
        return {(b.fold, b.coalitions[s]) for b in self.state.retraining.tested for s in b.slots}

    def problems(self):
        known = {"charter": self.state.charter, "events": self.history}
        return [
            *history_problems(SimpleNamespace(**known, findings=None, evaluation=None, stated=None))
        ]


def solo(name, fold=0):
    return events.SoloReceived(name=name, fold=fold, file=f"{name}{fold}")


@pytest.mark.parametrize("steps", range(6))
def test_a_run_that_loses_every_client_fails_and_resumes_with_nothing_lost(steps):
    run = Run()
    for _ in range(steps):
        run.step(only("abc"))
    run.step(NOBODY), run.step(NOBODY)
    assert run.state.failure.startswith("No client came to ")
    run.record(events.RunStarted(at=0))
    assert len(run.finish(only("abc")).measured()) == 16
    assert not [*run.problems(), *gaps_in_retraining(run.state)]


def test_the_operator_can_end_a_run_whose_clients_are_gone():
    run = Run(before=[events.RunStopped(last_round=1)])
    for _ in range(3):
        run.step(only("abc"))
    run.step(NOBODY), run.step(NOBODY)
    assert run.state.failure
    assert early_stop(run.state, at_once=True) == events.RetrainingEnded(is_cut_short=True)
    run.record(early_stop(run.state), events.RunStarted(at=0))
    assert len(run.finish(NOBODY).measured()) == 8


def test_a_run_that_was_stopped_early_still_waits_for_a_client_that_restarts():
    run = Run(before=[events.RunStopped(last_round=1)])
    run.record(events.RunStarted(at=-1000))
    run.step(only("abc"))
    assert isinstance(run.step(restarting := Attendance({"a", "b"})), Wait)
    run.record(early_stop(run.state))
    assert isinstance(run.step(restarting), retraining.AverageBundle)


def test_a_client_that_leaves_between_bundles_is_no_sign_of_forgery():
    run = Run(capacity=7, folds=1)
    for _ in range(3):
        run.step(only("abc"))
    assert retraining.due_coalitions(run.state, 0, {*"abc"}) == (0b101,)
    assert not run.finish(only("ab")).problems()
    assert [*gaps_in_retraining(run.state)] == ["That 1 planned coalition had to be left out."]


def test_a_coalition_that_is_lost_beside_an_absence_is_named():
    run = Run(folds=1)
    run.step(only("abc"))
    masks = run.state.open_bundle.coalitions
    run.record(*(events.BundleAnswered(name=name, file=name) for name in "ab"))
    lost = [slot for slot, mask in enumerate(masks) if mask.bit_count() > 1]
    run.record(events.BundleAveraged(file="g", lost=lost))
    assert [*gaps_in_retraining(run.finish(only("ab")).state)] == [
        "That c missed a part of the retraining.",
        "That the training of 1 coalition diverged.",
    ]


@pytest.mark.parametrize("capacity", [1, 3, 8])
def test_any_comings_and_goings_end_in_a_record_that_verifies(capacity):
    chance = random.Random(capacity)
    for _ in range(20):
        run = Run(capacity)
        for _ in range(chance.randrange(30)):
            run.step(only([name for name in "abc" if chance.random() < 0.8]))
            if run.state.failure:
                run.record(events.RunStarted(at=0))
        assert not run.finish(only(chance.choice(["a", "bc", "abc"]))).problems()


def test_a_receipt_from_before_a_client_began_afresh_is_left_out():
    def receipt(*solos):
        return Receipt(run_id="run", name="a", terms="", terms_sha256="", solos={0: solos})

    state, given = Run().state, [receipt("with other data"), receipt("a0")]
    assert [is_replaced(state, one, given) for one in given] == [True, False]
    assert not is_replaced(state, given[0], given[:1])
