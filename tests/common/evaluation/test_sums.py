import itertools
import zlib
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedgant.common.evaluation.findings import notes_about, warnings_about
from fedgant.common.evaluation.metrics import metrics_of
from fedgant.common.evaluation.sums import MAX_SUMS_BYTES, Sums
from fedgant.common.tensors.layout import UnusableError
from support.answers import by_site, made_up

KINDS = [(2, False), (3, False), (3, True)]
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=80)


@pytest.mark.parametrize(("classes", "is_multi_label"), KINDS)
def test_any_order_of_merging_gives_the_same_bytes(classes, is_multi_label):
    data = made_up(200, classes, is_multi_label=is_multi_label)
    parts = by_site(*data, sites=3)
    merged = {a.merge(b).merge(c).encode() for a, b, c in itertools.permutations(parts)}
    assert merged == {Sums.merge(*parts).encode()}
    ours, whole = metrics_of(Sums.merge(*parts)), metrics_of(Sums.of(*data))
    measured_by_site = {"intervals", "thresholds"}
    assert ours.model_dump(exclude=measured_by_site) == whole.model_dump(exclude=measured_by_site)


@pytest.mark.parametrize(("classes", "is_multi_label"), KINDS)
def test_they_hold_neither_the_images_order_nor_the_groups_ids(classes, is_multi_label):
    logits, labels, groups = made_up(90, classes, is_multi_label=is_multi_label)
    order = torch.randperm(90, generator=torch.Generator().manual_seed(0))
    shuffled = Sums.of(logits[order], labels[order], 7 - groups[order] * 1000)
    assert shuffled.encode() == Sums.of(logits, labels, groups).encode()


def test_they_do_not_tell_which_of_a_few_scores_are_one_patients():
    logits, labels = (
        torch.stack([torch.zeros(12), torch.arange(12.0) - 99], 1),
        torch.arange(12) % 2,
    )
    sent = []
    for seed in range(60):
        pairs = torch.randperm(6, generator=torch.Generator().manual_seed(seed)) // 2
        sent.append(Sums.of(logits, labels, pairs.repeat_interleave(2) + 3 * labels).encode())
    assert len(set(sent)) == 1


def use(content, classes, is_multi_label):
    """All that a coordinator does with sums that it accepts."""
    sums = Sums.decode(content, classes, is_multi_label)
    honest = Sums.of(*made_up(20, classes, is_multi_label=is_multi_label))
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        for found in (metrics_of(sums), metrics_of(sums.merge(honest))):
            assert "nan" not in str(found)
            figures = [found.accuracy, found.balanced_accuracy, found.auroc, found.auprc, found.f1]
            figures += [*found.recall, *found.precision, *sum(found.intervals.values(), ())]
            assert all(0 <= figure <= 1 for figure in figures if figure is not None)
            names = "abc"[:classes]
            warnings_about(found, names, is_multi_label=is_multi_label, has_class_weights=False)
            notes_about(found, names, "accuracy")


@SEEDED
@given(st.sampled_from(KINDS), st.data())
def test_any_honest_sums_are_accepted(kind, data):
    classes, is_multi_label = kind
    images = data.draw(st.integers(0, 8))

    def drawn(values, *shape):
        count = int(np.prod(shape))
        return torch.tensor(data.draw(st.lists(values, min_size=count, max_size=count))).view(shape)

    logits = drawn(st.floats(width=32), images, classes)
    if is_multi_label:
        labels = drawn(st.integers(0, 1), images, classes)
    else:
        labels = drawn(st.integers(0, classes - 1), images)
    use(Sums.of(logits, labels, drawn(st.integers(0, 3), images)).encode(), *kind)


@settings(SEEDED, max_examples=250)
@given(st.sampled_from(KINDS), st.data())
def test_changed_sums_are_refused_or_harmless(kind, data):
    honest = Sums.of(*made_up(9, kind[0], is_multi_label=kind[1]))
    words = np.frombuffer(zlib.decompress(honest.encode()), "<i4").copy()
    values = st.integers(-2, 12) | st.integers(-(2**31), 2**31 - 1)
    changes = st.dictionaries(st.integers(0, len(words) - 1), values, min_size=1, max_size=3)
    for place, value in data.draw(changes).items():
        words[place] = value
    with suppress(UnusableError):
        use(zlib.compress(words.tobytes()), *kind)


def test_what_is_not_this_runs_sums_is_refused():
    honest = Sums.of(*made_up(30, 3)).encode()
    longer = zlib.compress(zlib.decompress(honest) + bytes(10**7))
    for content in (b"", b"sums", honest[:-1], honest + b"\0", longer, bytes(MAX_SUMS_BYTES + 1)):
        with pytest.raises(UnusableError):
            Sums.decode(content, 3, False)
    for kind in ((2, False), (4, False), (3, True)):
        with pytest.raises(UnusableError):
            Sums.decode(honest, *kind)


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_a_count_that_disagrees_with_the_others_is_refused(is_multi_label):
    names = ["images", "accuracy", "recall", "precision", "jaccard", "calibration"]
    for name in [*names, "specificity" if is_multi_label else "confusion", "histogram"]:
        sums = Sums.of(*made_up(60, 3, is_multi_label=is_multi_label))
        counts = sums.histograms[0].positives if name == "histogram" else sums.totals[name]
        counts.flat[0] += 1
        with pytest.raises(UnusableError):
            Sums.decode(sums.encode(), 3, is_multi_label)
