import math

import pytest
import torch

from fedgant.server.scoring.gant.test_set import least_doubted, workload_for


@pytest.mark.parametrize(
    ("side", "classes", "per_class"), [(64, 10, 300), (64, 200, 30), (65, 10, 30), (224, 100, 15)]
)
@pytest.mark.usefixtures("whole_test_set")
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


def test_images_are_filtered_within_each_of_the_joint_models_classes():
    of_first_class = torch.tensor([0.90, 0.45, 0.99, 0.40, 0.80, 0.95])
    probabilities = torch.stack([of_first_class, 1 - of_first_class], dim=1)
    # Image 3 is more doubtful than the dropped 0 and 4, but it is its own class's best.
    assert least_doubted(probabilities, keep=0.5).tolist() == [2, 3, 5]


def test_the_filter_empties_no_class():
    assert least_doubted(torch.eye(3), keep=0.01).tolist() == [0, 1, 2]
