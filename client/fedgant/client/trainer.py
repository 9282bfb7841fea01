"""Turns a base model into this client's diff, for a round or for the audition."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fedgant.client.evidence import set_aside_samples
from fedgant.client.training import train
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.convergence import Convergence
from fedgant.common.data.images import Images
from fedgant.common.durations import format_duration
from fedgant.common.inference import Classifier, accuracy
from fedgant.common.model_names import is_factory
from fedgant.common.plan import Plan
from fedgant.common.seeds import derive_seed
from fedgant.common.tensors import Tensors, subtract

_ACCURACY_IMAGES = 1000
"""The base model's accuracy is measured on at most this many of the client's images."""
_COARSE_STEPS = 100


@dataclass(frozen=True)
class Trained:
    diff: Tensors
    """It is read from the model, so it holds only until that is next used."""
    epoch_losses: list[float]
    base_accuracy: float


class Trainer:
    def __init__(
        self,
        plan: Plan,
        name: str,
        classifier: Classifier,
        data: Images,
        epochs: int | None,
        say: Callable[[str], None],
    ) -> None:
        self._plan = plan
        self._seed = derive_seed(plan.seed, "client", name)
        self._classifier = classifier
        self.data = data
        self.model = classifier.model
        self._epochs = epochs or plan.training.epochs
        self._say = say

    def split_for_audition(self) -> tuple[Images, Images]:
        """The sample batch is left out, so that no model is tested on copies of its own images."""
        count = self._plan.sample_batch_size(len(self.data))
        return set_aside_samples(self.data, count, derive_seed(self._seed, "samples"))

    def train_round(self, number: int, base: Tensors, before_step: Callable[[], None]) -> Trained:
        settings = self._plan.training.model_copy(update={"epochs": self._epochs})
        label = f"Round {number}/{self._plan.rounds}"
        return self._train(label, number, base, self.data, settings, before_step, None)

    def audition(self, base: Tensors, before_step: Callable[[], None]) -> Trained:
        _, data = self.split_for_audition()
        training, audition = self._plan.training, self._plan.audition
        changes = audition.model_dump(include={"epochs", "lr", "momentum"}, exclude_none=True)
        until = None
        if audition.epochs == "auto":
            until = Convergence(len(data), training.batch_size, len(self._plan.images.classes))
            changes["epochs"] = until.max_epochs
        settings = training.model_copy(update=changes)
        return self._train("Audition", 0, base, data, settings, before_step, until)

    def _train(
        self,
        label: str,
        round_number: int,
        base: Tensors,
        data: Images,
        settings: TrainingSettings,
        before_step: Callable[[], None],
        until: Convergence | None,
    ) -> Trained:
        self.model.load_state_dict(base)
        seed = derive_seed(self._seed, "round", round_number)
        base_accuracy = self._accuracy_on(data, seed)
        losses: list[float] = []
        start = time.monotonic()
        is_built_in = not is_factory(self._plan.model)
        for loss in train(self._classifier, data, settings, seed, before_step, is_built_in):
            losses.append(loss)
            epoch = f"{len(losses)}" if until else f"{len(losses)}/{settings.epochs}"
            took, start = format_duration(time.monotonic() - start), time.monotonic()
            self._say(f"{label}  epoch {epoch}  loss {loss:.4f}  {took}")
            if not math.isfinite(loss) or (until and until.is_reached(losses)):
                break
        return Trained(subtract(self.model.state_dict(), base), losses, base_accuracy)

    def _accuracy_on(self, data: Images, seed: int) -> float:
        random = torch.Generator().manual_seed(seed)
        probe = data.select(torch.randperm(len(data), generator=random)[:_ACCURACY_IMAGES])
        fraction = accuracy(self._classifier.predict(probe.x), probe.y)
        # In full, the fraction would give away the number of images.
        return round(fraction * _COARSE_STEPS) / _COARSE_STEPS if self._plan.epsilon else fraction
