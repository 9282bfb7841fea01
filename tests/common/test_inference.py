import pytest
import torch

from fedgant.common.inference import batch_size


@pytest.mark.parametrize(
    ("side", "on_a_cpu", "on_a_gpu"), [(32, 85, 1365), (128, 16, 85), (224, 6, 27), (1024, 2, 2)]
)
def test_larger_images_are_run_in_smaller_batches(side, on_a_cpu, on_a_gpu):
    assert batch_size((3, side, side), torch.device("cpu")) == on_a_cpu
    assert batch_size((3, side, side), torch.device("cuda")) == on_a_gpu
