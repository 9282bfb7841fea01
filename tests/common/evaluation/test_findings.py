import pytest
import torch

from fedgant.common.evaluation.findings import notes_about, warnings_about
from fedgant.common.evaluation.metrics import metrics_of
from fedgant.common.evaluation.sums import Sums

CLASSES = ("clear", "tumour", "cyst")
NO_BETTER = "no better than always answering the commonest class, 'clear'"


def with_confusion(*rows, group_size=1):
    cells = torch.tensor(rows).flatten()
    pairs = torch.arange(len(cells)).repeat_interleave(cells)
    labels, given = pairs // len(rows), pairs % len(rows)
    groups = torch.arange(len(labels)) // group_size
    return metrics_of(Sums.of(torch.eye(len(rows))[given], labels, groups))


def warned(metrics, is_multi_label=False, has_class_weights=False):
    kind = {"is_multi_label": is_multi_label, "has_class_weights": has_class_weights}
    return warnings_about(metrics, CLASSES[: len(metrics.recall)], **kind)


@pytest.mark.parametrize(
    ("false_alarms", "found"), [(0, 0), (0, 1), (1, 1), (9, 1), (0, 11)], ids=str
)
def test_a_high_accuracy_does_not_hide_a_model_that_finds_next_to_nothing(false_alarms, found):
    metrics = with_confusion([2520 - false_alarms, false_alarms], [120 - found, found])
    first, second = warned(metrics)
    assert NO_BETTER in first
    assert "against 95.5%" in first
    assert f"{'almost never' if found else 'model never'} finds 'tumour' ({found} of 120" in second
    assert "class_weights: balanced" in first
    assert "a larger weight" in warned(metrics, has_class_weights=True)[0]


@pytest.mark.parametrize(
    "rows",
    [
        ([2200, 320], [74, 46]),
        ([2520, 0], [90, 30]),
        ([40, 10], [12, 38]),
        ([50, 0], [0, 3]),
        ([30, 5, 5], [5, 30, 5], [0, 0, 0]),
        ([30, 5], [0, 0]),
    ],
    ids=str,
)
def test_no_false_alarm(rows):
    assert warned(with_confusion(*rows)) == ()


def test_guessing_is_no_better_and_a_lead_on_few_images_may_be_luck():
    (warning,) = warned(with_confusion([250, 250], [245, 255]))
    assert NO_BETTER in warning
    assert "class_weights" not in warning
    (warning,) = warned(with_confusion([14, 6], [3, 3]))
    assert f"may be {NO_BETTER}" in warning


def test_weights_that_overshoot_are_not_to_be_raised():
    first, second = warned(with_confusion([5, 2515], [0, 120]), has_class_weights=True)
    assert "a smaller weight" in first
    assert "almost never finds 'clear'" in second
    assert "weight" not in warned(with_confusion([5, 2515], [0, 120]))[0]
    assert "class_weights: balanced" in warned(with_confusion([0, 0], [119, 1]))[0]


def test_a_good_model_that_never_finds_one_class():
    (warning,) = warned(with_confusion([90, 0, 0], [0, 90, 0], [4, 2, 0]))
    assert warning.startswith("The model never finds 'cyst' (0 of 6 images found).")


def test_multi_label_and_a_model_that_ranks_well_at_the_wrong_threshold():
    labels = (torch.arange(200)[:, None] % torch.tensor([5, 7, 20]) == 0).long()
    first, second = warned(metrics_of(Sums.of(labels - 2.0, labels)), is_multi_label=True)
    assert "no better than always giving each class's commonest answer" in first
    assert "predict --threshold" in first
    assert "never finds 'clear' (0 of 40 images found), 'tumour'" in second
    logits = labels - torch.tensor([0.5, 0.5, 2])
    (warning,) = warned(metrics_of(Sums.of(logits, labels)), is_multi_label=True)
    assert warning.startswith("The model never finds 'cyst' (0 of 10 images found).")


def test_a_model_that_gives_no_number():
    (warning,) = warned(metrics_of(Sums.of(torch.full((4, 2), torch.nan), torch.arange(4) % 2)))
    assert "no number (NaN) for 4 of 4 images" in warning


def test_notes():
    metrics = with_confusion([88, 0, 0], [6, 6, 0], [0, 0, 0], group_size=4)
    absent, few, flattering, *_ = notes_about(metrics, CLASSES, "accuracy")
    assert absent.startswith("No image of 'cyst' was tested")
    assert "'tumour' (12 images of 3 patients or groups)" in few
    assert "88.0% of the images are 'clear'" in flattering
    assert flattering not in notes_about(metrics, CLASSES, "auroc")
    alone = with_confusion([30, 5], [0, 0])
    assert "lack a class that auroc needs" in notes_about(alone, CLASSES[:2], "auroc")[1]
