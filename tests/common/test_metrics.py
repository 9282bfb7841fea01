import math
from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedgant.common.config.settings import MetricName
from fedgant.common.documents.status import RoundStatus
from fedgant.common.learning_task import SINGLE_LABEL
from fedgant.common.metrics import CHOSEN_METRICS, METRICS, measure
from fedgant.proto import coordinator_pb2 as pb


def test_accuracy_and_loss_by_hand():
    logits = torch.tensor([[0.8, 0.2], [0.4, 0.6], [0.9, 0.1]]).log()
    found = measure(SINGLE_LABEL, logits, torch.tensor([0, 1, 1]))
    assert found["accuracy"] == 2 / 3
    assert found["loss"] == pytest.approx(-math.log(0.8 * 0.6 * 0.1) / 3)


@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.name)
@given(sizes=st.lists(st.integers(1, 9), min_size=1, max_size=5), seed=st.integers(0, 999))
def test_the_statistics_of_parts_merge_into_that_of_the_whole(metric, sizes, seed):
    random = torch.Generator().manual_seed(seed)
    logits = torch.randn(sum(sizes), 3, generator=random)
    labels = torch.randint(3, [sum(sizes)], generator=random)
    parts = zip(logits.split(sizes), labels.split(sizes), strict=True)
    first, *others = (metric.statistic(SINGLE_LABEL, *part) for part in parts)
    whole = metric.statistic(SINGLE_LABEL, logits, labels)
    assert first.merge(*others).value == pytest.approx(whole.value, rel=1e-5)


def test_each_metric_has_its_fields_in_the_status_and_on_the_wire():
    fields = {curve.field for metric in METRICS for curve in metric.curves}
    assert fields <= RoundStatus.model_fields.keys() & {*pb.RoundStatus.DESCRIPTOR.fields_by_name}


def test_each_value_of_the_setting_can_be_shown():
    assert tuple(CHOSEN_METRICS) == get_args(MetricName)


def test_a_rounds_lines_show_the_chosen_metric_in_place_of_accuracy():
    figures = {"accuracy": 0.955, "test_metric": 0.5041, "held_out": 0.61}
    round_ = RoundStatus(round=3, state="done", held_out_by_site={"s10": 0.7, "s2": 0.5}, **figures)
    assert round_.summary(10).startswith("Round  3/10  accuracy 95.5%  reported")
    assert round_.summary(10, "auroc").startswith("Round  3/10  AUROC 0.504  reported")
    assert round_.held_out_summary(10, "balanced-accuracy") == (
        "Round  3/10  held-out balanced accuracy 61.0%  (s2 50.0%, s10 70.0%)"
    )
    crowd = round_.model_copy(update={"held_out_by_site": {str(n): n / 200 for n in range(150)}})
    assert crowd.held_out_summary(3, "f1").endswith("0.610  (0.000 to 0.745 at 150 clients)")
