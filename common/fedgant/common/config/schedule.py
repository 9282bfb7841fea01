"""How far a client's steps go, by round and within one. SCAFFOLD's corrections follow both."""

import math

from fedgant.common.config.settings import TrainingSettings


def scheduled_lr(settings: TrainingSettings, number: int, rounds: int) -> float:
    """`rounds` is the planned number. Any that an amendment adds have the final rate."""
    first, last = settings.lr, settings.final_lr or settings.lr / 10
    progress = (min(number, rounds) - 1) / max(rounds - 1, 1)
    return {
        "constant": first,
        "linear": first + (last - first) * progress,
        "cosine": last + (first - last) * (1 + math.cos(math.pi * progress)) / 2,
        "exponential": first * math.pow(last / first, progress),
    }[settings.lr_schedule]


def full_steps(settings: TrainingSettings, steps: float) -> float:
    """How far a round's first steps follow a constant gradient, in steps at full speed.

    SGD's momentum starts from nothing, so step k goes at 1 - momentum^k of that speed.
    """
    momentum = settings.momentum if settings.optimizer == "sgd" else 0
    return steps - momentum * (1 - math.pow(momentum, steps)) / (1 - momentum)
