"""Every figure against scikit-learn's on the pooled images."""

import itertools

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from fedgant.common.evaluation import answers
from fedgant.common.evaluation.curves import score_of
from fedgant.common.evaluation.findings import notes_about
from fedgant.common.evaluation.metrics import metrics_of, value_of
from fedgant.common.evaluation.sums import Sums
from support.answers import made_up, pooled

METRICS = ("accuracy", "balanced-accuracy", "auroc", "auprc", "f1")


def close(value):
    return pytest.approx(value, abs=1e-5, nan_ok=True)


def with_nan(values):
    return [np.nan if value is None else value for value in values]


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(("classes", "present"), [(2, 2), (5, 5), (5, 3)])
def test_one_label_an_image(classes, present, ties):
    logits, labels, groups = made_up(600, classes, present=present)
    if ties:
        logits = logits[torch.arange(600) % 20 + labels * 20]
    found = metrics_of(sums := pooled(logits, labels, groups))
    given, probabilities = logits.argmax(1), logits.double().softmax(1)
    every, judged = range(classes), [1] if classes == 2 else range(present)
    aurocs = [sk.roc_auc_score(labels == c, probabilities[:, c]) for c in range(present)]
    auprcs = [sk.average_precision_score(labels == c, probabilities[:, c]) for c in range(present)]
    by_class = {"labels": every, "average": None, "zero_division": np.nan}
    assert found.accuracy == close(sk.accuracy_score(labels, given))
    recalls = sk.recall_score(labels, given, **by_class)
    assert found.balanced_accuracy == close(np.nanmean(recalls))
    assert found.f1 == close(sk.f1_score(labels, given, labels=judged, average="macro"))
    assert found.auroc == close(np.mean([aurocs[c] for c in judged]))
    assert found.auprc == close(np.mean([auprcs[c] for c in judged]))
    assert found.class_auroc[:present] == close(aurocs)
    assert found.class_auprc[:present] == close(auprcs)
    assert found.class_auroc[present:] == (None,) * (classes - present)
    assert found.loss == close(sk.log_loss(labels, probabilities, labels=every))
    assert with_nan(found.recall) == close(recalls)
    assert with_nan(found.precision) == close(sk.precision_score(labels, given, **by_class))
    assert np.array_equal(found.confusion, sk.confusion_matrix(labels, given, labels=every))
    assert (found.images, found.groups) == (600, 200)
    assert [value_of(sums, metric) for metric in METRICS] == list(map(found.value, METRICS))


@pytest.mark.parametrize(("classes", "present"), [(2, 2), (5, 4)])
def test_multi_label(classes, present):
    logits, labels, groups = made_up(600, classes, present=present, is_multi_label=True)
    found, given = metrics_of(pooled(logits, labels, groups)), (logits > 0).long()
    truth, scores, said = labels[:, :present], logits[:, :present], given[:, :present]
    assert found.accuracy == close(1 - sk.hamming_loss(labels, given))
    each = [sk.balanced_accuracy_score(*pair) for pair in zip(truth.T, said.T, strict=True)]
    assert found.balanced_accuracy == close(np.mean(each))
    assert found.auroc == close(sk.roc_auc_score(truth, scores))
    assert found.auprc == close(sk.average_precision_score(truth, scores))
    assert found.f1 == close(sk.f1_score(truth, said, average="macro"))
    assert found.loss == close(sk.log_loss(labels.ravel(), logits.double().sigmoid().ravel()))
    by_class = {"average": None, "zero_division": np.nan}
    assert with_nan(found.recall) == close(sk.recall_score(labels, given, **by_class))
    assert with_nan(found.precision) == close(sk.precision_score(labels, given, **by_class))
    matrices = sk.multilabel_confusion_matrix(labels, given)
    assert np.array_equal(found.confusion, matrices.reshape(classes, 4))
    assert not found.thresholds


@pytest.mark.parametrize(("label", "f1"), [(0, None), (1, 0.8)])
def test_one_class_alone_defines_no_comparison_of_classes(label, f1):
    logits = torch.tensor([[0.0, 1], [0, 2], [1, 0]])
    found = metrics_of(Sums.of(logits, torch.full((3,), label)))
    assert (found.balanced_accuracy, found.auroc, found.auprc) == (None, None, None)
    assert (found.accuracy, found.f1) == (close((1 + label) / 3), f1 and close(f1))
    assert (found.recall[1 - label], found.thresholds, found.roc) == (None, (), ())


@pytest.mark.parametrize("labels", [torch.zeros(0).long(), torch.zeros(0, 3).long()])
def test_no_images_define_nothing(labels):
    sums = Sums.decode(Sums.of(torch.zeros(0, 3), labels).encode(), 3, labels.ndim == 2)
    assert [metrics_of(sums).value(metric) for metric in METRICS] == [None] * 5


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.002, -3), (0.002, 0), (200, 0)], ids=str)
def test_the_areas_hold_with_few_positives_for_a_timid_model_and_a_saturated_one(scale, offset):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        labels = torch.arange(500) < 10 + seed
        scores = ((torch.tensor(rng.normal(size=500)) + 1.5 * labels) * scale + offset).float()
        logits = torch.stack([torch.zeros(500), scores], 1)
        found = metrics_of(pooled(logits, labels.long(), torch.arange(500)), curves=False)
        assert abs(found.auroc - sk.roc_auc_score(labels, scores)) < 0.002
        assert abs(found.auprc - sk.average_precision_score(labels, scores)) < 0.002


def test_scores_that_the_grid_cannot_order_are_said_to_be_so():
    labels = torch.tensor([0, 1, 0, 0, 1, 1])
    scores = torch.arange(6) * 1e-9
    found = metrics_of(Sums.of(torch.stack([torch.zeros(6), scores], 1), labels))
    for order in itertools.permutations(range(6), 6):
        ranks = np.argsort(order)[labels == 1]
        precision = np.mean(np.arange(1, 4) / (np.sort(ranks) + 1))
        assert abs(found.auprc - precision) <= found.area_error
    assert abs(found.auroc - sk.roc_auc_score(labels, scores)) <= found.area_error
    assert any("too close to tell apart" in note for note in notes_about(found, "ab", "auroc"))
    assert metrics_of(pooled(*made_up(600, 2))).area_error < 1e-4


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_logits_that_are_not_finite(is_multi_label):
    logits, labels, groups = made_up(60, 3, is_multi_label=is_multi_label)
    logits[0, 0], logits[1], logits[2, 1] = torch.inf, -torch.inf, -torch.inf
    found = metrics_of(pooled(logits, labels, groups))
    assert found.accuracy == metrics_of(pooled(logits.clamp(-99, 99), labels, groups)).accuracy
    assert np.isfinite([found.loss, found.auroc]).all()
    logits[3], logits[4, 1] = torch.nan, torch.nan
    found = metrics_of(pooled(logits, labels, groups))
    assert (found.not_a_number, found.loss) == (2, None)
    assert "nan" not in str(found)


def test_the_curves_are_thinned_and_keep_their_areas():
    logits, labels, groups = made_up(9000, 3)
    found = metrics_of(pooled(logits, labels, groups))
    for index in range(3):
        roc, curve = np.array(found.roc[index]), np.array(found.precision_recall[index])
        assert max(len(roc), len(curve)) <= 120
        assert (roc[0].tolist(), roc[-1].tolist()) == ([0, 0], [1, 1])
        assert sk.auc(*roc.T) == pytest.approx(found.class_auroc[index], abs=0.002)
        assert sk.auc(*curve.T) == pytest.approx(found.class_auprc[index], abs=0.01)
    brief = metrics_of(pooled(logits, labels, groups), curves=False)
    assert (brief.roc, brief.calibration, brief.auroc) == ((), (), found.auroc)


def test_calibration_by_hand():
    probabilities = torch.tensor([0.02, 0.08, 0.91, 0.93, 0.95])
    logits = torch.stack([1 - probabilities, probabilities], 1).log()
    found = metrics_of(Sums.of(logits, torch.tensor([0, 0, 1, 0, 1])))
    bins = [(one.probability, one.observed, one.images) for one in found.calibration]
    assert bins == [close((0.05, 0, 2)), close((0.93, 2 / 3, 3))]
    assert found.calibration_error == close((2 * 0.05 + 3 * (0.93 - 2 / 3)) / 5)
    logits = torch.tensor([[0.65, 0.3, 0.05], [0.2, 0.19, 0.61]]).log()
    (top,) = metrics_of(Sums.of(logits, torch.tensor([0, 1]))).calibration
    assert (top.probability, top.observed) == close((0.63, 0.5))


@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (0.001, -3), (30, 0), (1000, 0), (1, 60), (0, 0)], ids=str
)
def test_a_threshold_gives_what_it_states(scale, offset):
    logits, labels, groups = made_up(600, 2)
    logits = logits * scale + torch.tensor([0, offset])
    thresholds = metrics_of(pooled(logits, labels, groups)).thresholds
    assert [one.wanted for one in thresholds] == [0.8, 0.9, 0.95, 0.99]
    for one in thresholds:
        given = answers.scores_of(logits, False)[:, 1] >= score_of(one.threshold)
        assert one.wanted <= one.sensitivity == close(sk.recall_score(labels, given))
        assert one.specificity == close(sk.recall_score(labels, given, pos_label=0))
        assert one.precision == close(sk.precision_score(labels, given))
        if scale == 1 and not offset:
            assert one.sensitivity < one.wanted + 1 / labels.sum()
            assert len(str(one.threshold)) < 9


def test_past_the_limits_only_the_counts_remain(monkeypatch):
    logits, labels, groups = made_up(600, 201)
    whole = metrics_of(pooled(logits, labels, groups))
    assert (whole.confusion, whole.roc, whole.auroc is None) == (None, (), False)
    monkeypatch.setattr(answers, "MAX_SCORES", 201 * 599)
    found = metrics_of(pooled(logits, labels, groups))
    assert (found.auroc, found.auprc, found.recall) == (None, None, whole.recall)
    assert "too many images" in " ".join(notes_about(found, list(map(str, range(201))), "auroc"))
