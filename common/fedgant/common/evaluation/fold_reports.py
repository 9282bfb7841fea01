"""What a site sends about the models that it tested on one fold: counts, by block of images.

A *block* is a few whole groups. Every model is tested on the same blocks, so the coordinator can
tell how much a difference between two models owes to the choice of test images.
"""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from torch import Tensor

from fedgant.common.config.settings import AREAS
from fedgant.common.evaluation.answers import Answers, scores_of
from fedgant.common.evaluation.intervals import Flags, Integers
from fedgant.common.tensors.layout import UnusableError

Counts = NDArray[np.integer[Any]]

BINS = 32
"""How finely a model's scores for a class are counted, from about the lowest to the highest."""
_UNITS = 1 << 12
"""A bin's width is a whole number of these parts of the score's inverse hyperbolic sine."""
_LAST_UNIT = 90 * _UNITS
"""Only logits at both ends of float32 give a score beyond it, which counts as the last."""
_MANY_CLASSES = 100
_MAX_IMAGES = 10**9


def blocks_for(classes: int) -> int:
    """Many classes get fewer blocks, which keeps the report small."""
    return 8 if classes <= _MANY_CLASSES else 4


def ranked_classes(classes: int, is_multi_label: bool) -> range:
    """The classes that F1, AUROC and AUPRC are means over. Of two, that is the second."""
    return range(1 if classes == 2 and not is_multi_label else 0, classes)


def _shapes(
    models: int, classes: int, is_multi_label: bool, metric: str
) -> dict[str, tuple[int, ...]]:
    blocks, ranked = blocks_for(classes), len(ranked_classes(classes, is_multi_label))
    shapes = {"images": (blocks,), "own": (blocks, classes), "found": (models, blocks, classes)}
    if is_multi_label or metric == "f1":
        shapes["mistaken"] = shapes["found"]
    if metric in AREAS:
        shapes["grids"] = (models, ranked, 2)
        shapes["histograms"] = (models, blocks, 2, ranked, BINS)
    return shapes


def max_report_bytes(models: int, classes: int, is_multi_label: bool, metric: str) -> int:
    """No encoded report is longer. Most take under a tenth of it."""
    size = 4 * sum(map(math.prod, _shapes(models, classes, is_multi_label, metric).values()))
    return size + size // 100 + 64


@dataclass(frozen=True, eq=False)
class FoldReport:
    """Several models' counts on one site's fold. It has no image, id, order or logit."""

    is_multi_label: bool
    images: Counts
    """For each block."""
    own: Counts
    """Blocks x classes: the images that have the class."""
    found: Counts
    """Models x blocks x classes: those of them for which the model gives the class."""
    mistaken: Counts | None = None
    """The other images for which it does. Only multi-label data and F1 need them."""
    grids: Counts | None = None
    """Models x ranked classes x 2: where the first bin starts, and a bin's width."""
    histograms: Counts | None = None
    """Models x blocks x 2 x ranked classes x bins: the class's own images, then the others, by
    rising score. Only AUROC and AUPRC need them."""

    @classmethod
    def of(
        cls, logits: Iterable[Tensor], labels: Tensor, groups: Tensor | None, metric: str, seed: int
    ) -> "FoldReport":
        """Takes each model's logits in turn, of which there must be one or more.

        Labels of images x classes are multi-label. Without `groups`, each image is its own.
        """
        counter, by_model = None, []
        for one in logits:
            answers = Answers(one, labels, groups)
            counter = counter or _Counter(answers, seed)
            by_model.append(counter.count(answers, metric))
        assert counter, "A report needs a model."
        stacked = {name: np.stack([one[name] for one in by_model]) for name in by_model[0]}
        return cls(labels.ndim == 2, counter.images, counter.by_block(counter.truth), **stacked)

    def has_images_of(self, other: "FoldReport") -> bool:
        return np.array_equal(self.images, other.images) and np.array_equal(self.own, other.own)

    def edges(self, models: slice) -> NDArray[np.float64]:
        """Models x ranked classes x the bins' edges, on a scale that all sites share."""
        assert self.grids is not None
        start, width = np.moveaxis(self.grids[models].astype(float), 2, 0)[..., None]
        edges: NDArray[np.float64] = start + width * np.arange(BINS + 1)
        return edges

    def encode(self) -> bytes:
        """Deflates the counts as uint32, with all the lowest bytes first, which deflates best."""
        parts = (self.images, self.own, self.found, self.mistaken, self.grids, self.histograms)
        numbers = np.concatenate([one.ravel().astype("<u4") for one in parts if one is not None])
        return zlib.compress(numbers.view(np.uint8).reshape(-1, 4).T.tobytes())

    @classmethod
    def decode(
        cls, content: bytes, models: int, classes: int, is_multi_label: bool, metric: str
    ) -> "FoldReport":
        """Reads what another party encoded. No more is inflated than an honest report takes."""
        if len(content) > (most := max_report_bytes(models, classes, is_multi_label, metric)):
            raise UnusableError(f"it has {len(content):,} bytes, above {most:,}")
        shapes, stream = _shapes(models, classes, is_multi_label, metric), zlib.decompressobj()
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        try:
            inflated = stream.decompress(content, 4 * int(ends[-1]) + 1)
        except zlib.error:
            raise UnusableError("it is not a deflated stream of counts") from None
        if len(inflated) != 4 * ends[-1] or not stream.eof or stream.unused_data:
            raise UnusableError("its length does not fit the models and classes that were tested")
        numbers = np.frombuffer(inflated, np.uint8).reshape(4, -1).T.copy().view("<u4")
        parts = zip(shapes.items(), np.split(numbers, ends[:-1]), strict=True)
        counts = {name: _compact(part).reshape(shape) for (name, shape), part in parts}
        report = cls(is_multi_label, **counts)
        _check(report)
        return report


def _compact(counts: Counts) -> Counts:
    """The coordinator holds every report at once. Cast the result before any arithmetic."""
    return counts.astype(np.min_scalar_type(int(counts.max(initial=0))))


class _Counter:
    """Counts any model's answers in the blocks of one fold."""

    def __init__(self, answers: Answers, seed: int) -> None:
        self._blocks = blocks_for(answers.classes)
        self.truth = _by_class(answers.labels, answers.classes)
        self._block_of = self._dealt(answers, RandomState(seed))
        self.images = np.bincount(self._block_of, minlength=self._blocks)

    def _dealt(self, answers: Answers, random: RandomState) -> Integers:
        """Deals the groups out in turn, by their rarest class, so that each class is spread."""
        rarity = self.truth.sum(0).argsort(kind="stable").argsort()
        images, classes = self.truth.nonzero()
        rarest = np.full(answers.groups, answers.classes)
        np.minimum.at(rarest, answers.group_of[images], rarity[classes])
        order = np.lexsort((random.permutation(answers.groups), rarest))
        turns: Integers = (order.argsort() + random.randint(self._blocks)) % self._blocks
        return turns[answers.group_of]

    def by_block(self, flags: Flags) -> Counts:
        return np.stack([flags[self._block_of == block].sum(0) for block in range(self._blocks)])

    def count(self, answers: Answers, metric: str) -> dict[str, Counts]:
        given = _by_class(answers.given, answers.classes)
        counts = {"found": self.by_block(given & self.truth)}
        if answers.is_multi_label or metric == "f1":
            counts["mistaken"] = self.by_block(given & ~self.truth)
        if metric in AREAS:
            counts |= self._by_score(answers)
        return {name: _compact(one) for name, one in counts.items()}

    def _by_score(self, answers: Answers) -> dict[str, Counts]:
        """Each model has its own grid, since a weak model's scores may all lie close together."""
        ranked = ranked_classes(answers.classes, answers.is_multi_label)
        scores = scores_of(answers.logits, answers.is_multi_label).numpy()[:, ranked.start :]
        units = np.floor(np.arcsinh(scores) * _UNITS).astype(np.int64) + _LAST_UNIT
        units = units.clip(0, 2 * _LAST_UNIT)
        highest = units.max(0, initial=0)
        lowest = np.minimum(units.min(0, initial=2 * _LAST_UNIT), highest)
        width = (highest - lowest) // (BINS - 1) + 1
        start = lowest // width * width
        shape = (self._blocks, 2, len(ranked), BINS)
        is_other = ~self.truth[:, ranked.start :]
        place = (self._block_of[:, None], is_other, range(len(ranked)), (units - start) // width)
        cells = np.ravel_multi_index(place, shape).ravel()
        histograms = np.bincount(cells, minlength=math.prod(shape)).reshape(shape)
        return {"grids": np.stack([start, width], 1), "histograms": histograms}


def _by_class(labels: Integers | Flags, classes: int) -> Flags:
    flags: Flags = labels > 0 if labels.ndim == 2 else labels[:, None] == np.arange(classes)
    return flags


def _check(report: FoldReport) -> None:
    """Refuses counts that contradict one another. It cannot tell a consistent lie."""
    images, own = report.images.astype(np.int64), report.own.astype(np.int64)
    if images.sum() > _MAX_IMAGES:
        raise UnusableError(f"it claims more than {_MAX_IMAGES:,} images")
    others = images[:, None] - own
    agreed = [others >= 0, report.found <= own]
    if report.mistaken is not None:
        agreed.append(report.mistaken <= others)
    if not report.is_multi_label:
        agreed.append(own.sum(1) == images)
        if report.mistaken is not None:
            agreed.append(report.found.sum(2) + report.mistaken.sum(2) == images)
    if report.grids is not None and report.histograms is not None:
        first = ranked_classes(own.shape[1], report.is_multi_label).start
        agreed.append(report.histograms.sum(4) == np.stack([own, others], 1)[..., first:])
        if not (report.grids[..., 1].all() and (report.grids <= 2 * _LAST_UNIT).all()):
            raise UnusableError("a bin is not on the grid")
    if not all(map(np.all, agreed)):
        raise UnusableError("its counts do not add up")
