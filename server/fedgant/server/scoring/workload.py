"""How many images GANT makes, and how large. Every model of every client has to see each one."""

import math
from dataclasses import dataclass

from fedgant.common.working_images import Shape

_LARGEST_SMALL_IMAGE = 64 * 64
_TEST_SET_BYTES = 512 << 20


@dataclass(frozen=True)
class Workload:
    training_batch: int
    per_class: int
    drawn_at_once: int
    shape: Shape
    """Of the test set. It is the run's, unless that would take too much memory."""


def is_large(shape: Shape) -> bool:
    return shape[1] * shape[2] > _LARGEST_SMALL_IMAGE


def workload_for(shape: Shape, classes: int) -> Workload:
    """`classes` counts those that there is evidence of."""
    if not is_large(shape):
        per_class = max(3000 // classes, 30)
        return Workload(64, per_class, drawn_at_once=per_class, shape=shape)
    per_class = max(300 // classes, 15)
    scale = min(math.sqrt(_TEST_SET_BYTES / (classes * per_class * math.prod(shape))), 1)
    height, width = (math.ceil(scale * side) for side in shape[1:])
    return Workload(8, per_class, drawn_at_once=8, shape=(shape[0], height, width))
