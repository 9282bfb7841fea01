import pytest
import torch

from fedgant.common.models.classifier import Classifier, batch_size
from fedgant.common.plan import ImageSpec


@pytest.mark.parametrize(
    ("side", "on_a_cpu", "on_a_gpu"), [(32, 85, 1365), (128, 16, 85), (224, 6, 27), (1024, 2, 2)]
)
def test_larger_images_are_run_in_smaller_batches(side, on_a_cpu, on_a_gpu):
    assert batch_size((3, side, side), torch.device("cpu")) == on_a_cpu
    assert batch_size((3, side, side), torch.device("cuda")) == on_a_gpu


def test_smaller_images_are_scaled_to_the_runs_shape():
    spec = ImageSpec(classes=("a", "b"), shape=(1, 1, 4))
    classifier = Classifier(torch.nn.Flatten(), spec, torch.device("cpu"))
    x = torch.tensor([0, 255], dtype=torch.uint8).view(1, 1, 1, 2)
    assert classifier.predict(x).tolist() == [pytest.approx([0, 0.25, 0.75, 1])]
