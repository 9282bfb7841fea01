"""The votes' shares and intervals, on a game that is small enough to work out by hand."""

import math

import pytest
import torch
from torch import tensor

from fedgant.server.scoring.vote_errors import Doubts, estimate_shares
from fedgant.server.scoring.votes import image_weights

LABELS = torch.arange(2).repeat_interleave(100)
# Of the two members, the first adds 0.5 on every image and the second 0.5 on those of class 0.
# So the values are 1/2 and 1/4, and the plain shares 2/3 and 1/3.
BY_IMAGE = torch.stack([torch.ones(200), LABELS == 0]).double() / 2


def estimate(cases, by_image=BY_IMAGE, gaps=0.0, **doubts):
    doubts = Doubts(tensor([cases, cases]), tensor(gaps), **doubts)
    return estimate_shares(by_image, LABELS, image_weights(LABELS), 1, doubts)


def reach(found):
    return float(found.highs[1] - found.shares[1])


def test_short_auditions_add_an_equal_share_to_the_error_and_move_nothing():
    usual, short = estimate(20), estimate(20, are_auditions_short=True)
    assert short.shares.equal(usual.shares)
    assert reach(short) == pytest.approx(math.hypot(reach(usual), 1 / 2))


def test_by_hand():
    # A member's surplus is 1/6 in size on every image, and 1/2 on the case that is added.
    variance = (1 / 36 + 1 / 4 / 5) / (2 * 5) / (3 / 4) ** 2
    moved = (variance**4 / (variance**4 + 3 * (1 / 36) ** 4) - 0.001) / 0.999
    half_width = math.sqrt(9 * variance + (2 * 0.03) ** 2 + (0.1 / 2) ** 2)
    shares = tensor([2 / 3 - moved / 6, 1 / 3 + moved / 6]).double()
    found = estimate(5, gaps=0.03)
    assert found.moved == pytest.approx(moved, rel=1e-3)
    for figures, offset in [
        (found.shares, 0),
        (found.lows, -half_width),
        (found.highs, half_width),
    ]:
        torch.testing.assert_close(figures, (shares + offset).clamp(0, 1), atol=1e-5, rtol=0)


def test_fewer_cases_widen_the_intervals_and_even_the_shares():
    many, few, one = map(estimate, [20, 3, 1])
    assert many.lows[0] > few.lows[0] > one.lows[0] == 0
    assert many.moved < 0.01 < few.moved < 0.9 < one.moved


def test_no_number_of_cases_hides_the_error_of_the_game():
    assert reach(estimate(100)) == reach(estimate(20))


def test_a_class_from_summaries_counts_as_six_cases():
    assert reach(estimate(0)) == reach(estimate(6))


def test_a_few_cases_on_which_all_agree_give_no_narrow_interval():
    assert reach(estimate(3, by_image=torch.full((2, 200), 0.25).double())) > 0.4


def test_a_head_start_widens_the_intervals():
    widening = reach(estimate(20, head_start=0.02)) ** 2 - reach(estimate(20)) ** 2
    assert widening == pytest.approx((15 * 0.02 / 2) ** 2)


def test_untested_classes_may_belong_to_anybody():
    whole, found = estimate(20), estimate(20, untested=0.25)
    torch.testing.assert_close(found.lows, 0.75 * whole.lows)
    torch.testing.assert_close(found.highs, 0.75 * whole.highs + 0.25)


@pytest.mark.parametrize("lead", [0, 1e-12, 1e-3])
def test_a_sliver_of_worth_does_not_take_the_whole_budget(lead):
    found = estimate(20, by_image=tensor([[lead], [-0.1]]).double().expand(2, 200))
    assert found.shares.tolist() == pytest.approx([0.5, 0.5], abs=1e-3)
    assert (found.lows.tolist(), found.highs.tolist()) == ([0, 0], [1, 1])


def test_a_member_that_clearly_adds_nothing_gets_not_a_cent():
    found = estimate(20, by_image=tensor([[0.5], [-0.01]]).double().expand(2, 200))
    assert found.shares.tolist() == [1, 0]


def test_a_lone_member_has_it_all():
    found = estimate(1, by_image=BY_IMAGE[:1], head_start=1, untested=0.5)
    assert [found.shares.item(), found.lows.item(), found.highs.item()] == [1, 1, 1]


def test_noisy_auditions_widen_the_intervals_and_even_the_shares():
    usual, noisy = estimate(8), estimate(8, are_auditions_noisy=True)
    assert noisy.moved > usual.moved
    assert reach(noisy) ** 2 - 0.05**2 == pytest.approx(1.5 * (reach(usual) ** 2 - 0.05**2))
