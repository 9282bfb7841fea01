import pytest
import torch
from torch import tensor

from fedgant.common.data.images import Images
from fedgant.common.privacy.summary import Features, Summary
from fedgant.server.scoring.gant.drafts import Blends, Crops, are_near_copies
from fedgant.server.scoring.gant.prototypes import Prototypes, denoised

SHAPE = (1, 4, 4)


def dots(*values):
    return tensor(values).float().view(-1, 1, 1, 1)


def test_blends_have_their_classs_weighted_mean_and_variance():
    blends = Blends(dots(9, 0, 7, 4), tensor([0, 3, 0, 3]), tensor([1.0, 3, 1, 1]))
    drawn = blends.draw(tensor([3]).repeat(20_000), torch.Generator().manual_seed(0))
    assert (float(drawn.mean()), float(drawn.var())) == pytest.approx((1, 3), abs=0.1)


def test_a_crop_is_three_parts_of_one_sample_of_its_class_and_one_of_another():
    x = dots(0, 255, 99).byte().expand(-1, 1, 70, 90)
    crops = Crops(Images(x, tensor([2, 2, 0])), tensor([3.0, 1, 1]), (1, 70, 90))
    drawn = crops.draw(tensor([2]).repeat(400), torch.Generator().manual_seed(0))
    greys, counts = drawn.mean((1, 2, 3)).round(decimals=3).unique(return_counts=True)
    assert greys.tolist() == [-1, -0.5, 0.5, 1]
    assert (counts / 400).tolist() == pytest.approx([9 / 16, 3 / 16, 3 / 16, 1 / 16], abs=0.06)


def test_the_wiener_filter_by_hand():
    # In common: 3, with variance 1/2 and so a strength of 8.5. The departures are then 13/6 and
    # -11/6, whose mean square is 145/36, of which 109/36 is beyond the noise.
    found = denoised(tensor([[5.0], [1.0]]), torch.ones(2, 1), tensor([0]))
    expected = [17 / 6 + departure * 109 / 145 for departure in (13 / 6, -11 / 6)]
    assert found.flatten().tolist() == pytest.approx(expected)


def summary_of(grey, count):
    sums = torch.zeros(2, 16)
    sums[0] = count * Features(SHAPE).of(torch.full((1, *SHAPE), grey))
    return Summary(sums, tensor([count, 0.0]))


def test_a_prototype_is_the_mean_image_and_no_count_buys_control_of_it():
    summaries = [summary_of(-0.5, 1000), summary_of(-0.5, 1000), summary_of(0.5, 10**9)]
    prototypes = Prototypes(summaries, SHAPE, epsilon=8)
    assert prototypes.classes.tolist() == [0]
    assert prototypes.draw(tensor([0]), torch.Generator()).abs().max() < 0.01


def test_a_near_copy_is_close_for_the_spacing_of_the_samples_there():
    samples = dots(0, 0, 1, 11)
    found = are_near_copies(dots(-0.6, -0.8, 3, 5, 19), samples)
    assert found.tolist() == [True, False, False, True, False]
    assert are_near_copies(dots(99), dots(0)).all()
