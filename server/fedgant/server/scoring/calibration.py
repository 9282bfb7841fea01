"""Temperature scaling (Guo et al., 2017), so that overconfidence buys no share."""

import torch
from torch import Tensor

from fedgant.server.scoring.shapley import balanced_mean

_BISECTIONS = 30
_LOG2_SCALE_LIMIT = 8.0


def calibrated(logits: Tensor, labels: Tensor) -> Tensor:
    """The softmax at the temperature that minimises the class-balanced cross-entropy."""
    logits = logits.double() - logits.double().mean(1, keepdim=True)
    # Rescaled first, so that the result is the same however sharp the model was.
    logits /= logits.std().clamp_min(torch.finfo(torch.float32).tiny)
    of_label = logits.gather(1, labels[:, None])[:, 0]
    low, high = -_LOG2_SCALE_LIMIT, _LOG2_SCALE_LIMIT
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        probabilities = (logits * 2**middle).softmax(1)
        # The loss is convex in the scale, and this is its slope.
        slope = balanced_mean((probabilities * logits).sum(1) - of_label, labels)
        low, high = (middle, high) if slope < 0 else (low, middle)
    return probabilities.float()
