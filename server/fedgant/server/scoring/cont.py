"""The paper's contribution, Cont_k = sqrt(n) * sum_i F_ki * acc(M_k, D_i)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedgant.common.learning_task import SINGLE_LABEL


def class_accuracy(logits: Tensor, labels: Tensor) -> list[float | None]:
    """acc(M_k, D_i) for each class i, or None where D_i is empty."""
    classes = logits.shape[1]
    right = torch.bincount(
        labels[SINGLE_LABEL.is_right(logits, labels)], minlength=classes
    ).tolist()
    sizes = torch.bincount(labels, minlength=classes).tolist()
    return [hits / size if size else None for hits, size in zip(right, sizes, strict=True)]


def class_fractions(histogram: Sequence[int]) -> list[float]:
    """F_ki, the fraction of a client's images in each class."""
    total = sum(histogram)
    return [count / total for count in histogram]


def class_coverage(histogram: Sequence[int]) -> float:
    """n, the fraction of all classes that a client holds."""
    return sum(count > 0 for count in histogram) / len(histogram)


def cont(histogram: Sequence[int], accuracies: Sequence[float | None]) -> float:
    """Cont_k, the paper's score of one client. A class with no test images adds nothing."""
    terms = zip(class_fractions(histogram), accuracies, strict=True)
    return math.sqrt(class_coverage(histogram)) * sum(f * (acc or 0) for f, acc in terms)
