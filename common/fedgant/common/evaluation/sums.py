"""What a site sends about its held-out images: whole numbers that merge by being added.

They hold no image, no id and no order. docs/evaluation.md says what they do reveal.
"""

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fedgant.common.config.settings import AREAS
from fedgant.common.evaluation.answers import MEANS, Answers, ClassAnswers, scored_classes
from fedgant.common.evaluation.histogram import LAST_BIN, Histogram
from fedgant.common.evaluation.intervals import Floats, design_effect
from fedgant.common.evaluation.proportions import Proportion
from fedgant.common.tensors.layout import UnusableError

MAX_SUMS_BYTES = 32 << 20
MAX_CONFUSION_CLASSES = 200
CALIBRATION_BINS = 10
UNIT = 1 << 24
"""A loss or a probability is counted in parts of 1 / UNIT, so that the order of adding is free."""
TENTHS = 10
"""What a site measures of its groups' scores is rounded, so that it cannot tell whose they are."""
_FEWEST_GROUPS = 8
"""On fewer, even a rounded measure could tell, so a cautious constant is sent in its place."""
_CAUTIOUS_OVERLAP = 2
_COARSE_UNIT = UNIT >> 6
_MAX_LOSS = 10_000
_MAX_IMAGES = 10**9


def _shapes(classes: int, is_multi_label: bool) -> dict[str, tuple[int, ...]]:
    by_class, has_confusion = (classes, len(Proportion._fields)), classes <= MAX_CONFUSION_CLASSES
    return {
        "images": (),
        # The sets whose histograms have ranks in place of scores.
        "ranked_only": (),
        # Images with a logit that is NaN.
        "not_a_number": (),
        "loss": (),
        "accuracy": by_class[1:],
        "recall": by_class,
        "precision": by_class,
        "jaccard": by_class,
        **({"specificity": by_class} if is_multi_label else {}),
        **({"confusion": (classes, classes)} if has_confusion and not is_multi_label else {}),
        # For each bin: its answers, those that were true, and the sum of their probabilities.
        "calibration": (3, CALIBRATION_BINS),
        # For a class's positives and negatives: their number times their design effect, in tenths.
        "likeness": (classes, 2),
        # For each of MEANS: the groups times how far the classes vary together, in tenths.
        "overlap": (len(MEANS),),
    }


@dataclass(frozen=True, eq=False)
class Sums:
    """One model's sums on a set of labelled images. No group may be in two sets that are merged."""

    classes: int
    is_multi_label: bool
    totals: dict[str, Floats]
    """By the names in `_shapes`. They are whole numbers, as floats so that none can overflow."""
    histograms: dict[int, Histogram]
    """For each of `scored_classes`."""

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor, groups: Tensor | None = None) -> "Sums":
        """Labels of images x classes are multi-label. Without `groups`, each image is its own."""
        return cls.of_answers(Answers(logits, labels, groups))

    @classmethod
    def of_answers(cls, answers: Answers) -> "Sums":
        shapes = _shapes(answers.classes, answers.is_multi_label)
        totals = {name: np.zeros(shape) for name, shape in shapes.items()}
        totals["images"] += answers.images
        totals["not_a_number"] += answers.not_a_number
        totals["accuracy"] += Proportion.of(*answers.accuracy())
        if "confusion" in totals:
            np.add.at(totals["confusion"], (answers.labels, answers.given), 1)
        _add_probabilities(totals, answers)
        histograms = {}
        together, apart = np.zeros((len(MEANS), answers.groups)), np.zeros(len(MEANS))
        for one in answers.by_class():
            for name, by_group in one.proportions.items():
                totals[name][one.index] = Proportion.of(*by_group)
            if one.histogram:
                histograms[one.index] = one.histogram[0]
                totals["likeness"][one.index] = _likeness(one)
            for row, metric in enumerate(MEANS):
                for influences in one.influences(metric):
                    together[row] += influences
                    apart[row] += influences @ influences
        overlap = np.square(together).sum(1) / np.where(apart > 0, apart, 1)
        if answers.groups < _FEWEST_GROUPS and len(answers.scored) > 1:
            overlap[np.isin(MEANS, AREAS)] = _CAUTIOUS_OVERLAP
        totals["overlap"] = np.rint(np.maximum(overlap, 1) * TENTHS) * answers.groups
        return cls(answers.classes, answers.is_multi_label, totals, histograms)

    @property
    def images(self) -> int:
        return int(self.totals["images"])

    @property
    def accuracy(self) -> Proportion:
        return Proportion(*self.totals["accuracy"].tolist())

    def by_class(self, proportion: str) -> list[Proportion]:
        return [Proportion(*row) for row in self.totals[proportion].tolist()]

    @property
    def has_scores(self) -> bool:
        return not self.totals["ranked_only"]

    def without_scores(self) -> "Sums":
        """Keeps only the order of the histograms' bins, and coarse sums of probabilities.

        The order gives this set's own AUROC and AUPRC, and cannot be pooled with another's.
        """
        ranks = {
            index: replace(one, bins=-np.arange(len(one.bins)))
            for index, one in self.histograms.items()
        }
        calibration = self.totals["calibration"].copy()
        calibration[2] = np.rint(calibration[2] / _COARSE_UNIT) * _COARSE_UNIT
        totals = self.totals | {"ranked_only": np.ones(()), "calibration": calibration}
        return replace(self, totals=totals, histograms=ranks)

    def merge(self, *others: "Sums") -> "Sums":
        parts = (self, *others)
        totals = {name: np.sum([part.totals[name] for part in parts], 0) for name in self.totals}
        scored = scored_classes(float(totals["images"]), self.classes, self.is_multi_label)
        histograms = {
            index: Histogram.merged([part.histograms[index] for part in parts])
            for index in (() if others and totals["ranked_only"] else scored)
        }
        return Sums(self.classes, self.is_multi_label, totals, histograms)

    def encode(self) -> bytes:
        """Deflates the totals as int64, and then the histograms as int32.

        Each histogram is its length, the steps from bin to bin, the positives and the negatives.
        """
        parts = [np.ravel(total).astype("<i8").tobytes() for total in self.totals.values()]
        for one in self.histograms.values():
            steps = -np.diff(one.bins, prepend=LAST_BIN + 1)
            numbers = np.concatenate([[len(steps)], steps, one.positives, one.negatives])
            parts.append(numbers.astype("<i4").tobytes())
        return zlib.compress(b"".join(parts), 3)

    @classmethod
    def decode(cls, content: bytes, classes: int, is_multi_label: bool) -> "Sums":
        """Reads what another party encoded. No more is inflated than honest sums could take."""
        if len(content) > MAX_SUMS_BYTES:
            raise UnusableError(f"it has {len(content):,} bytes, above {MAX_SUMS_BYTES:,}")
        stream, shapes = zlib.decompressobj(), _shapes(classes, is_multi_label)
        size = sum(map(math.prod, shapes.values()))
        numbers = _Numbers(_inflated(stream, content, 8 * size), "<i8")
        totals = {
            name: numbers.take(math.prod(shape)).reshape(shape) for name, shape in shapes.items()
        }
        images, histograms = int(totals["images"]), {}
        scored = scored_classes(images, classes, is_multi_label)
        most = 4 * len(scored) * (1 + 3 * images)
        numbers = _Numbers(_inflated(stream, stream.unconsumed_tail, most + 1), "<i4")
        for index in scored:
            length = int(numbers.take(1)[0])
            steps, positives, negatives = numbers.take(3 * length).reshape(3, length)
            _require(steps.all() and steps.sum() <= 2 * LAST_BIN + 1, "a bin is not on the grid")
            bins = LAST_BIN + 1 - steps.astype(np.int64).cumsum()
            histograms[index] = Histogram(bins, positives, negatives)
        is_over = stream.eof and not (numbers.rest or stream.unused_data)
        _require(is_over, "it does not end where this run's sums do")
        sums = cls(classes, is_multi_label, totals, histograms)
        _check(sums)
        return sums


def _add_probabilities(totals: dict[str, Floats], answers: Answers) -> None:
    """Adds the loss and the calibration bins."""
    for scores, truth in answers.in_chunks():
        if answers.is_multi_label:
            losses = np.logaddexp(0, np.where(truth, -scores, scores)).mean(1)
        else:
            losses = np.logaddexp(0, -scores[truth])
            rows = np.arange(len(scores))
            judged = np.ones_like(rows) if answers.classes == 2 else scores.argmax(1)
            scores, truth = scores[rows, judged], truth[rows, judged]
        totals["loss"] += np.rint(np.minimum(losses, _MAX_LOSS) * UNIT).sum()
        probabilities = (1 + np.tanh(scores.ravel() / 2)) / 2
        bins = np.minimum(probabilities * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
        for row, weights in enumerate((None, truth.ravel(), np.rint(probabilities * UNIT))):
            totals["calibration"][row] += np.bincount(bins, weights, CALIBRATION_BINS)


def _likeness(one: ClassAnswers) -> list[float]:
    """Measures how alike a group's images rank, among the positives and among the negatives."""
    influences, sides = one.image_influences("auroc"), []
    for side in (one.truth, ~one.truth):
        sizes = one.whole.by_group(side)
        images, squares, alike = sizes.sum(), sizes @ sizes, 1.0
        groups = float(np.count_nonzero(sizes))
        can_measure = groups >= _FEWEST_GROUPS and squares > images
        if can_measure and influences is not None and np.ptp(own := influences[side]) > 0:
            by_group, worst = one.whole.by_group(influences * side), squares / images
            measured = float(by_group @ by_group / (own @ own))
            effect = design_effect(measured, worst, groups - 1)
            alike = min((effect - 1) / (worst - 1), 1)
        sides.append(TENTHS * images + round(TENTHS * alike) * (squares - images))
    return sides


def _inflated(stream: "zlib._Decompress", content: bytes, most: int) -> bytes:
    try:
        return stream.decompress(content, most)
    except zlib.error:
        raise UnusableError("it is not a deflated stream of sums") from None


class _Numbers:
    """Reads counts from bytes, from the start on."""

    def __init__(self, content: bytes, dtype: str) -> None:
        self.rest, self._dtype = memoryview(content), np.dtype(dtype)

    def take(self, count: int) -> Floats:
        size = count * self._dtype.itemsize
        _require(size <= len(self.rest), "it is too short for this run's classes")
        numbers, self.rest = np.frombuffer(self.rest[:size], self._dtype), self.rest[size:]
        _require((numbers >= 0).all(), "it has a negative count")
        return numbers.astype(float)


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnusableError(otherwise)


def _check(sums: Sums) -> None:
    """Refuses sums that contradict one another. It cannot tell a consistent lie from the truth."""
    totals, images, accuracy = sums.totals, sums.images, sums.accuracy
    _require(images <= _MAX_IMAGES, f"it claims more than {_MAX_IMAGES:,} images")
    names = [name for name in ("recall", "precision", "jaccard", "specificity") if name in totals]
    proportions = [accuracy, *(one for name in names for one in sums.by_class(name))]
    _require(
        all(one.is_possible() and one.groups <= accuracy.groups <= images for one in proportions),
        "its sums over groups are impossible",
    )
    (own, found), (given, rightly), (either, both) = (totals[name].T[:2] for name in names[:3])
    agreed = [found == rightly, found == both, either == own + given - found, either <= images]
    if sums.is_multi_label:
        others, passed = totals["specificity"].T[:2]
        agreed += [others == images - own, passed == images - either]
        agreed += [accuracy[:2] == (images * sums.classes, found.sum() + passed.sum())]
    else:
        agreed += [own.sum() == given.sum() == images, accuracy[:2] == (images, found.sum())]
    if (confusion := totals.get("confusion")) is not None:
        agreed += [
            confusion.sum(1) == own,
            confusion.sum(0) == given,
            confusion.diagonal() == found,
        ]
    _require(all(map(np.all, agreed)), "its counts do not add up")
    for index, histogram in sums.histograms.items():
        sides = np.array([histogram.positives.sum(), histogram.negatives.sum()])
        likeness = totals["likeness"][index] / TENTHS
        _require(
            (histogram.positives + histogram.negatives).all()
            and (sides == (own[index], images - own[index])).all()
            and ((sides <= likeness) & (likeness <= sides**2)).all(),
            "a histogram does not agree with its counts",
        )
    answers, true, probabilities = totals["calibration"]
    overlap = totals["overlap"] / TENTHS
    _require(
        answers.sum() == accuracy.trials
        and ((true <= answers) & (probabilities <= answers * UNIT)).all()
        and ((accuracy.groups <= overlap) & (overlap <= accuracy.groups * 2 * sums.classes)).all()
        and totals["not_a_number"] <= images
        and totals["loss"] <= images * _MAX_LOSS * UNIT,
        "a sum is out of its range",
    )
