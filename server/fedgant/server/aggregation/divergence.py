"""Telling a model that has diverged from one that is only slow to start."""

import math
from collections.abc import Callable
from statistics import median_low

import torch
from torch import Tensor

from fedgant.common.errors import FedgantError
from fedgant.common.metrics import LOSS, MetricValues
from fedgant.common.plan import ImageSpec
from fedgant.server.logic.state import Round

_BLOWN_UP = 1.5
"""Times the initial weights' norm. A slow start can look as bad, but has hardly moved them."""
_CONSTANT_BELOW = 0.01
_VARIED_ABOVE = 0.5
_EXPLODED_ABOVE = 100
"""Times the loss of guessing."""
_PROBES = 16


class DivergedError(FedgantError):
    """Training has diverged, so the round's new model cannot be used."""

    def __init__(
        self, round_number: int, symptom: str, rates: str = "training.lr or federation.lambda"
    ) -> None:
        super().__init__(f"Training diverged in round {round_number}: {symptom}. Lower {rates}.")
        self._finding = round_number, symptom

    def under_server_optimizer(self) -> "DivergedError":
        rates = "the lr or momentum of federation.server_optimizer, or training.lr"
        return DivergedError(*self._finding, rates)


def probe_images(images: ImageSpec) -> Tensor:
    """Makes noise images from dark to bright, to check the model of a run with no test set."""
    noise = torch.rand(_PROBES, *images.shape, generator=torch.Generator().manual_seed(0))
    return (noise * torch.linspace(16, 255, _PROBES).view(-1, 1, 1, 1)).to(torch.uint8)


def check_health(
    round_: Round,
    logits: Tensor,
    evaluation: MetricValues | None,
    growth: float,
    guessing: float,
    logits_before: Callable[[], Tensor],
) -> None:
    """Raises DivergedError if the new model, whose `logits` these are, has diverged.

    `growth` is its weights' norm over the initial model's, and `guessing` the loss of guessing.
    """
    test_loss = evaluation[LOSS.name] if evaluation else 0
    if not (logits.isfinite().all() and math.isfinite(test_loss)):
        raise DivergedError(round_.number, "the new model gives NaN or infinity")
    is_constant = len(logits) > 1 and _spread(logits) < _CONSTANT_BELOW
    if is_constant and (growth >= _BLOWN_UP or _spread(logits_before()) > _VARIED_ABOVE):
        raise DivergedError(round_.number, "the new model gives the same answer for every image")
    if growth < _BLOWN_UP:
        return
    losses = [loss for diff in round_.diffs.values() for loss in diff.epoch_losses[-1:]]
    loss = max(test_loss, median_low(losses or [round_.train_loss or 0]))
    if loss > _EXPLODED_ABOVE * guessing:
        symptom = f"the loss is {loss:.3g}, where guessing gives {guessing:.3g}"
        raise DivergedError(round_.number, symptom)


def _spread(logits: Tensor) -> float:
    """The most that any logit varies from image to image."""
    return float((logits - logits[0]).abs().max())
