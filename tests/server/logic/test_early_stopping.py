from dataclasses import replace

import pytest

from fedgant.common.config.privacy import PrivacySettings
from fedgant.server.logic import events
from fedgant.server.logic.early_stopping import rounds_since_lowest
from fedgant.server.logic.rounds import next_step
from support.states import after, joined, new_run, opened, pushed


@pytest.mark.parametrize(
    ("losses", "min_improvement", "expected"),
    [
        ([3, 2, 1], 0, 0),
        ([3, 1, 2, 1], 0, 2),
        ([3, 2.75, 2.5], 0.5, 2),
        # Small falls add up, since each is measured from the last that counted.
        ([3, 2.75, 2.5, 2.25], 0.5, 0),
    ],
)
def test_rounds_since_the_lowest_loss(losses, min_improvement, expected):
    assert rounds_since_lowest(losses, min_improvement) == expected


def played(losses, test_losses=None, **federation):
    state = after(new_run(clients=1, **{"rounds": 9} | federation), joined("a"))
    for index, loss in enumerate(losses):
        evaluation = test_losses and {"accuracy": 0.5, "loss": test_losses[index]}
        closed = events.RoundClosed(model="m", evaluation=evaluation, bytes_down=0, at=1)
        state = after(state, opened("a"), pushed("a", index + 1, losses=(loss,)), closed)
    return state


def test_the_run_stops_when_its_patience_runs_out_and_is_then_scored():
    assert isinstance(next_step(played([2, 1, 1], patience=2), 0), events.RoundOpened)
    state = played([2, 1, 1, 1.5], patience=2)
    assert (stop := next_step(state, 0)) == events.RunStopped(last_round=4, cause="patience")
    assert after(state, stop).phase == "scoring"


def test_the_test_loss_decides_where_there_is_one():
    assert isinstance(next_step(played([2, 1], [1, 2], patience=1), 0), events.RunStopped)
    assert isinstance(next_step(played([1, 2], [2, 1], patience=1), 0), events.RoundOpened)


def test_without_patience_a_run_goes_on():
    assert isinstance(next_step(played([1, 2, 3, 4]), 0), events.RoundOpened)


def test_a_private_run_with_no_figure_to_watch_does_not_stop():
    state = played([1, 1, 1], patience=2)
    assert isinstance(next_step(state, 0), events.RunStopped)
    settings = state.settings.model_copy(update={"privacy": PrivacySettings(epsilon=3)})
    private = replace(state, charter=state.charter.model_copy(update={"settings": settings}))
    assert isinstance(next_step(private, 0), events.RoundOpened)
