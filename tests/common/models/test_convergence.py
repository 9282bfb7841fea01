import math

from fedgant.common.models.convergence import Convergence

LARGE = Convergence(images=3200, batch_size=32, classes=10)


def test_a_window_is_64_steps_and_at_least_two_epochs():
    assert LARGE.window == 2
    assert Convergence(images=100, batch_size=32, classes=10).window == 16


def test_a_loss_that_still_falls_is_not_near():
    assert not LARGE.is_near([2.0, 1.5, 1.0, 0.7])


def test_a_loss_that_falls_slowly_is_near_but_not_reached():
    # It gained ln(10) - 0.30 = 2.0 over guessing, and 0.06 of that (3%) in the last window.
    losses = [1.0, 0.36, 0.36, 0.30, 0.30]
    assert (LARGE.is_near(losses), LARGE.is_reached(losses)) == (True, False)


def test_a_level_loss_is_reached():
    assert LARGE.is_reached([1.0, 0.31, 0.31, 0.30, 0.30])


def test_a_spike_that_cancels_a_fall_is_not_level():
    assert not LARGE.is_near([1.7, 1.5, 1.2, 2.0])


def test_a_model_that_never_left_chance_has_not_converged():
    assert not LARGE.is_near([math.log(10)] * 10)


def test_too_few_epochs_show_nothing():
    assert not LARGE.is_near([0.3, 0.3, 0.3])
