"""What a client says of its own work with each heartbeat: its device, speed and progress."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from fedgant.common.plan import Plan
from fedgant.proto import coordinator_pb2 as pb

_LEAST_SECONDS_FOR_A_SPEED = 1.0


def has_noisy_count(plan: Plan) -> bool:
    """Whether steps and speed must stay at the site, since either would give the true count."""
    return bool(plan.privacy.epsilon or plan.epsilon)


class Meter:
    """The thread that trains sets these figures, and the heartbeat's thread reads them."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._device = device
        self.progress: float | None = None
        self.images_per_second: float | None = None
        self._is_coarse = has_noisy_count(plan)
        self._epochs = self._epochs_done = 0

    def activity(self, with_progress: bool) -> pb.Activity:
        """Its figures are rounded to what a person would read."""
        progress, speed = self.progress if with_progress else None, self.images_per_second
        return pb.Activity(
            device=self._device_name,
            progress=None if progress is None else round(progress, 3),
            images_per_second=None if speed is None else float(f"{speed:.2g}"),
        )

    @cached_property
    def _device_name(self) -> str:
        device = self._device
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()

    @contextmanager
    def task_of(self, epochs: int) -> Iterator[None]:
        """Counts the block's epochs as all of a task's training, unless it is within another."""
        if self._epochs or not epochs:
            yield
            return
        self._epochs, self._epochs_done, self.progress = epochs, 0, 0
        try:
            yield
            self.progress = 1
        finally:
            self._epochs = 0

    def watch(
        self,
        train: Callable[[Callable[[], None]], Iterator[float]],
        before_step: Callable[[], None],
        steps: int,
        images: int,
    ) -> Iterator[float]:
        """Passes on the losses of `train`, whose epochs each have so many steps and images."""
        taken, start = 0, math.nan

        def count_step() -> None:
            nonlocal taken, start
            before_step()
            start = start if taken else time.monotonic()
            self._advance(taken / steps)
            if (seconds := time.monotonic() - start) > _LEAST_SECONDS_FOR_A_SPEED:
                self.images_per_second = images * taken / steps / seconds
            taken += 1

        for loss in train(before_step if self._is_coarse else count_step):
            if taken:
                self.images_per_second = images / (time.monotonic() - start)
            self._epochs_done, taken = self._epochs_done + 1, 0
            self._advance(0)
            yield loss

    def _advance(self, part_of_an_epoch: float) -> None:
        if self._epochs:
            self.progress = min((self._epochs_done + part_of_an_epoch) / self._epochs, 1)
