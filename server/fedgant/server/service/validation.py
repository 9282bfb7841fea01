"""Checks on what clients send, made before any of it counts."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from fedgant.common.config.privacy import PrivacySettings
from fedgant.common.documents.spending import Spending
from fedgant.common.limits import MAX_EPOCHS, MAX_IMAGES
from fedgant.common.plan import ImageSpec, Plan
from fedgant.common.privacy.budget import recompute
from fedgant.common.privacy.site_tests import decode_test, value_of
from fedgant.common.privacy.summary import COUNT_WEIGHT, Summary, deviation
from fedgant.common.tensors.compression import expand
from fedgant.common.tensors.layout import Layout, UnusableError, read_tensors
from fedgant.common.tensors.state_dicts import first_non_finite, norm

_MAX_NORM = 1e150
_MAX_LOSS = torch.finfo(torch.float32).max
_EPSILON_ROUNDING = 1e-6
_DEVIATIONS = 10
"""Honest noise stays within this many standard deviations."""


def check_diff(path: Path, layout: Layout) -> float:
    """Checks a diff's layout and values, and returns the L2 norm of its floating tensors."""
    diff = expand(layout.read(path))
    if (size := norm(diff)) <= _MAX_NORM:
        return size
    if name := first_non_finite(diff):
        raise UnusableError(f"{name} holds NaN or infinity; if training diverged, lower the lr")
    raise UnusableError("its values are too large to measure")


def check_metrics(epoch_losses: Sequence[float], base_accuracy: float) -> None:
    if not epoch_losses:
        raise UnusableError("it comes with no training loss")
    if len(epoch_losses) > MAX_EPOCHS:
        raise UnusableError(f"it comes with the losses of more than {MAX_EPOCHS:,} epochs")
    if not all(abs(loss) <= _MAX_LOSS for loss in epoch_losses):
        raise UnusableError("its loss is NaN or infinite; if training diverged, lower the lr")
    if not 0 <= base_accuracy <= 1:
        raise UnusableError("its accuracy is not between 0 and 1")


def check_sample_batch(path: Path, most: int, images: ImageSpec, groups: Sequence[int]) -> None:
    """A client may have consent for fewer than the `most` that the run asks for."""
    tensors, classes = read_tensors(path), len(images.classes)
    size = min(max(tensors["y"].numel(), 1), most) if "y" in tensors else most
    labels = Layout.of_sample_batch(size, images).take(tensors)["y"]
    if labels.min() < 0 or labels.max() >= classes:
        raise UnusableError(f"it has labels outside 0 to {classes - 1}")
    counts = torch.bincount(labels, minlength=classes).tolist()
    if groups and not (
        len(groups) == classes
        and all(min(count, 1) <= n <= count for n, count in zip(groups, counts, strict=True))
    ):
        raise UnusableError("its numbers of groups do not fit its labels")


def check_summary(path: Path, layout: Layout, epsilon: float, samples: int) -> tuple[int, ...]:
    """Refuses what no set of images could give. Returns the estimated histogram."""
    tensors = layout.read(path)
    if name := first_non_finite(tensors):
        raise UnusableError(f"{name} holds NaN or infinity")
    summary, noise = Summary(**tensors), deviation(epsilon)
    slack = _DEVIATIONS * noise / COUNT_WEIGHT + 1
    if abs(summary.samples - samples) > slack * math.sqrt(len(summary.counts)):
        raise UnusableError(
            f"it adds up to {summary.samples}, but the client joined with {samples}"
        )
    longest = summary.counts + slack + noise * (math.sqrt(summary.sums.shape[1]) + _DEVIATIONS)
    if summary.counts.min() < -slack or (summary.sums.norm(dim=1) > longest).any():
        raise UnusableError("its sums are larger than its counts allow")
    return summary.histogram(epsilon)


def check_histogram(counts: Sequence[int], images: ImageSpec, samples: int | None) -> None:
    """Noisy counts need not add up, and have no `samples`."""
    if len(counts) != (classes := len(images.classes)):
        raise UnusableError(f"it has {len(counts)} counts for {classes} classes")
    if samples is None:
        if max(counts) > MAX_IMAGES:
            raise UnusableError(f"it counts more than {MAX_IMAGES:,} images")
    elif images.is_multi_label:
        if max(counts) > samples:
            raise UnusableError(f"it counts {max(counts)}, but the client joined with {samples}")
    elif sum(counts) != samples:
        raise UnusableError(f"it adds up to {sum(counts)}, but the client joined with {samples}")


def check_spending(figures: Mapping[str, object], privacy: PrivacySettings) -> Spending:
    """It can check the arithmetic, though not that the client adds the noise."""
    if not privacy.epsilon:
        raise UnusableError("this run has no privacy.epsilon")
    try:
        spending = Spending.model_validate(figures)
        epsilon = recompute(spending)
    except (ValueError, OverflowError):
        raise UnusableError("its figures are out of range") from None
    if not (abs(epsilon - spending.epsilon) <= _EPSILON_ROUNDING * privacy.epsilon):
        raise UnusableError(f"its figures give an epsilon of {epsilon:g}, and not its own")
    if spending.epsilon > privacy.epsilon or spending.delta != privacy.delta:
        raise UnusableError("it is not within the run's privacy.epsilon and privacy.delta")
    return spending


def check_not_withheld(size: int) -> None:
    if not size:
        raise UnusableError("the client has spent this task's part of its epsilon already")


def check_size(size: int, most: int) -> None:
    if size > most:
        raise UnusableError(f"it has {size:,} bytes, and the most is {most:,}")


def check_sums(path: Path, plan: Plan, metric: str) -> float | None:
    """Refuses sums that no images could give. Returns their value of the metric."""
    return value_of(decode_test(path.read_bytes(), plan), metric)


def check_gain(ends: Sequence[float]) -> tuple[float, float] | None:
    if not ends:
        return None
    if not (len(ends) == 2 and -1 <= ends[0] <= ends[1] <= 1):
        raise UnusableError("the interval of its gain is not one from -1 to 1")
    return ends[0], ends[1]
