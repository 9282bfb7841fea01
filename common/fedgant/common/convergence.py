"""When an audition has trained for long enough. Clients stop by this; scoring flags by it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

_MIN_WINDOW_EPOCHS = 2
_MIN_WINDOW_STEPS = 64
_MAX_WINDOWS = 20
_TOLERANCE = 0.03


@dataclass(frozen=True)
class Convergence:
    """Compares windows of epochs, since a small client's epoch is too short to show a trend."""

    images: int
    batch_size: int
    classes: int

    @property
    def window(self) -> int:
        steps_per_epoch = math.ceil(self.images / self.batch_size)
        return max(_MIN_WINDOW_EPOCHS, math.ceil(_MIN_WINDOW_STEPS / steps_per_epoch))

    @property
    def max_epochs(self) -> int:
        return _MAX_WINDOWS * self.window

    def reached(self, epoch_losses: Sequence[float]) -> bool:
        """Whether the last window gained at most 3% of all that was gained over guessing."""
        if len(epoch_losses) < 2 * self.window:
            return False
        last = fmean(epoch_losses[-self.window :])
        before = fmean(epoch_losses[-2 * self.window : -self.window])
        gained = math.log(self.classes) - last
        return gained > 0 and abs(before - last) <= _TOLERANCE * gained
