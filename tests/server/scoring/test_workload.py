import math

import pytest

from fedgant.server.scoring.workload import workload_for


@pytest.mark.parametrize(
    ("side", "classes", "per_class"), [(64, 10, 300), (64, 200, 30), (65, 10, 30), (224, 100, 15)]
)
def test_fewer_large_images_are_made_at_their_full_size(side, classes, per_class):
    workload = workload_for((3, side, side), classes)
    assert (workload.per_class, workload.shape) == (per_class, (3, side, side))


@pytest.mark.parametrize("classes", [2, 100, 1000])
def test_a_test_set_that_would_not_fit_is_scaled_down_in_proportion(classes):
    workload = workload_for((3, 2048, 1024), classes)
    _, height, width = workload.shape
    size = classes * workload.per_class * math.prod(workload.shape)
    assert size == pytest.approx(2**29, rel=0.02)
    assert height == pytest.approx(2 * width, abs=1)
