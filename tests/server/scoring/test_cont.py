import math

import pytest
import torch

from fedgant.server.scoring.cont import class_accuracy, cont


def test_class_accuracy_by_hand():
    logits = torch.eye(4)[[0, 1, 1, 1, 3, 0]]
    assert class_accuracy(logits, torch.tensor([0, 0, 0, 0, 3, 2])) == [0.25, None, 0, 1]


def test_cont_by_hand():
    # n = 2/4, and F = (3/4, 1/4, 0, 0).
    expected = math.sqrt(0.5) * (0.75 * 0.8 + 0.25 * 0.4)
    assert cont([30, 10, 0, 0], [0.8, 0.4, 1.0, 0.0]) == pytest.approx(expected)


def test_a_class_with_no_test_images_adds_nothing():
    assert cont([10, 10], [1.0, None]) == 0.5
