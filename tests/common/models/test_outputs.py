import math
from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch

from fedgant.client.training.loop import train
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.data.images import Images
from fedgant.common.errors import InputError
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.outputs import read_logits
from fedgant.common.plan import ImageSpec

SPEC = ImageSpec(classes=("a", "b", "c"), shape=(1, 28, 28))
SOFTMAX = SPEC.model_copy(update={"output": "probabilities"})
LOGITS = torch.tensor([[1.0, -2, 3], [0, 5, 1]])
OTHER, FEATURES = torch.zeros(2, 3), torch.zeros(2, 7)


@pytest.mark.parametrize(
    "output",
    [
        SimpleNamespace(logits=LOGITS),
        {"aux": OTHER, "logits": LOGITS},
        {"features": FEATURES, "out": LOGITS},
        namedtuple("Outputs", "aux logits")(OTHER, LOGITS),
        make_dataclass("Outputs", ["features", "scores"])(FEATURES, LOGITS),
        (LOGITS, OTHER),
        [torch.tensor(0.5), None, FEATURES, LOGITS],
        LOGITS[:, :, None, None],
    ],
)
def test_the_logits_are_found_in_what_a_model_returns(output):
    assert torch.equal(read_logits(output, SPEC), LOGITS)


def test_a_squeezed_answer_for_one_image_is_a_row():
    assert torch.equal(read_logits(LOGITS[0], SPEC), LOGITS[:1])


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ({"coarse": OTHER, "fine": LOGITS}, r"a dict with coarse \(2x3\) and fine \(2x3\), in"),
        ((FEATURES,), r"a tuple with item 0 \(2x7\), in"),
        (None, "a NoneType, in"),
    ],
)
def test_an_output_with_no_clear_logits_is_described(output, expected):
    with pytest.raises(InputError, match=expected):
        read_logits(output, SPEC)


def test_probabilities_become_their_logarithms_only_in_a_run_that_says_so():
    given = torch.tensor([[0.5, 0.25, 0.25], [1, 0, 0]])
    halves = torch.tensor([[1, 2, 2], [0, math.log2(1e30), math.log2(1e30)]])
    torch.testing.assert_close(read_logits(given, SOFTMAX), -math.log(2) * halves)
    assert torch.equal(read_logits(given, SPEC), given)
    # Some models leave out their softmax in training.
    assert torch.equal(read_logits(LOGITS, SOFTMAX), LOGITS)


def test_a_model_that_ends_in_softmax_trains_as_it_would_without():
    data = Images(torch.randint(256, (16, 1, 28, 28), dtype=torch.uint8), torch.arange(16) % 3)

    def losses(name, spec):
        classifier = Classifier(build_model(name, spec, 0), spec, torch.device("cpu"))
        return list(train(classifier, data, TrainingSettings(epochs=3, lr=0.003), 0, int))

    plain = losses("support.models:linear", SPEC)
    assert losses("support.ecosystem:with_softmax", SOFTMAX) == pytest.approx(plain, rel=1e-4)
