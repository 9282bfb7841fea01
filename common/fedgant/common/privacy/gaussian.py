"""The analytic Gaussian mechanism.

After Balle and Wang, "Improving the Gaussian mechanism for differential privacy" (2018).
"""

import math
import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

DELTA = 1e-5
_BISECTIONS = 60


def delta_of(epsilon: float, deviation: float) -> float:
    """The exact delta of Gaussian noise on a query of sensitivity 1."""
    half_gap, shift = 1 / (2 * deviation), epsilon * deviation
    ends = torch.tensor([half_gap - shift, -half_gap - shift], dtype=torch.float64)
    near, far = torch.special.log_ndtr(ends).tolist()
    return math.exp(near) - math.exp(min(epsilon + far, 0))


def noise_deviation(epsilon: float, sensitivity: float, delta: float = DELTA) -> float:
    """Finds the least noise deviation that gives (epsilon, delta), erring towards more noise."""
    too_little, enough = 1e-6, 1e6
    for _ in range(_BISECTIONS):
        middle = math.sqrt(too_little * enough)
        is_enough = delta_of(epsilon, middle) <= delta
        too_little, enough = (too_little, middle) if is_enough else (middle, enough)
    return sensitivity * enough


def secret_uniform(shape: Sequence[int]) -> Tensor:
    """Values between 0 and 1 from the operating system's randomness, so no seed can undo them."""
    words = np.frombuffer(os.urandom(8 * math.prod(shape)), np.int64)
    return torch.from_numpy(((words & (2**52 - 1)) + 0.5) / 2**52).view(tuple(shape))


def secret_noise(shape: Sequence[int]) -> Tensor:
    """The same for standard normal values."""
    normal: Tensor = torch.special.ndtri(secret_uniform(shape))
    return normal
