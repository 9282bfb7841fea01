"""Turns a base model into this client's diff, for a round or for the audition."""

import math
import time
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass

import torch
from torch import Tensor

from fedgant.client.activity import Meter
from fedgant.client.evidence import set_aside_samples
from fedgant.client.training.linear_heads import SideBySide
from fedgant.client.training.loop import TrainingStep, batches, train
from fedgant.client.training.private import PrivateSgd
from fedgant.client.training.scaffold import uncorrected
from fedgant.client.training.views import Views, count_views, describe, describe_refusal
from fedgant.common import logs
from fedgant.common.config.schedule import scheduled_lr
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.config.user_code import is_factory
from fedgant.common.data.images import Images
from fedgant.common.data.sample_batch import beside_batch
from fedgant.common.errors import InputError
from fedgant.common.metrics import ACCURACY
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.convergence import Convergence
from fedgant.common.models.cut import NoCutError
from fedgant.common.models.layers import local_tensors
from fedgant.common.plan import Plan
from fedgant.common.seeds import derive_seed
from fedgant.common.tensors.layout import Layout, UnusableError
from fedgant.common.tensors.state_dicts import (
    Tensors,
    load_weights,
    parameter_names,
    subtract,
    weights_of,
    without,
)
from fedgant.common.text import format_duration

_logger = logs.get_logger(__name__)

_ACCURACY_IMAGES = 1000
"""The base model's accuracy is measured on at most this many of the client's images."""
_ACCURACY_VALUES = 200 * 3 * 224 * 224
"""And on fewer large ones, which take long and much memory."""
_COARSE_STEPS = 100


@dataclass(frozen=True)
class Trained:
    """The outcome of local training: the diff, and the figures that are sent with it."""

    diff: Tensors
    """It is read from the model, so it holds only until that is next used."""
    epoch_losses: list[float]
    base_accuracy: float


class Trainer:
    """Trains the model on one client's images, for a round or for the audition."""

    def __init__(
        self,
        plan: Plan,
        name: str,
        classifier: Classifier,
        data: Images,
        epochs: int | None,
        frozen: Set[str] = frozenset(),
        step: TrainingStep | None = None,
        private: PrivateSgd | None = None,
    ) -> None:
        """Sets up training. A base model may lack the `frozen` tensors once the model has them."""
        self.plan = plan
        self.rounds = plan.rounds
        """As amended. The learning rate keeps to the plan's."""
        self.seed = derive_seed(plan.seed, "client", name)
        self.classifier = classifier
        self.data = data
        self.model = classifier.model
        self._epochs = epochs or plan.training.epochs
        self.frozen = frozen
        classes = len(plan.images.classes)
        self.local = local_tensors(self.model, plan.training.local_layers, classes, frozen)
        """The tensors that never leave the site. The client finds them itself."""
        self.step = step
        if plan.privacy.epsilon and not private:
            private = PrivateSgd(plan, len(data), epochs)
        self.private = private
        """In a private run. A client gives it, since it must rest on the noisy count."""
        self.class_weights: Sequence[float] = ()
        """By class, once the run has settled them."""
        self.sent_samples: str | None = None
        """The hash of the sample batch, if one was sent before a restart."""
        self.batch_rows: Tensor | None = None
        """Those of the sample batch, if --shareable has chosen them."""
        self.withholds_batch = False
        """The batch was settled before a restart, and may not be sent again."""
        self.meter = Meter(plan, classifier.device)
        self._views: Views | None = None
        self._may_keep_features = bool(frozen & parameter_names(self.model))

    def load(self, weights: Tensors) -> None:
        load_weights(self.model, weights, strict=not self.frozen)

    def logits(self, images: Images, weights: Tensors | None = None) -> Tensor:
        """The answers for held-out images, of these weights or else of those last trained."""
        if weights is not None:
            self.load(weights)
        if self.frozen and not self.step and self.plan.training.views:
            self.classifier.keep_features(self.frozen, for_training=True)
        return self.classifier.predict(images.x)

    def split_for_audition(self) -> tuple[Images, Tensor]:
        """Splits the data into the sample batch and the rows to audition on.

        They are kept apart so that no model is tested on images that it trained on.
        """
        count = self.plan.sample_batch_size(len(self.data))
        seed = derive_seed(self.seed, "samples")
        if (batch := self.batch_rows) is not None:
            return self.data.select(batch), beside_batch(self.data, batch, count, seed)
        return set_aside_samples(self.data, count, seed, self.sent_samples)

    def samples_to_send(self) -> Images | None:
        return None if self.withholds_batch else self.split_for_audition()[0]

    def round_settings(self, number: int) -> TrainingSettings:
        lr = scheduled_lr(self.plan.training, number, self.plan.rounds)
        return self.plan.training.model_copy(update={"epochs": self._epochs, "lr": lr})

    def train_round(
        self,
        number: int,
        base: Tensors,
        before_step: Callable[[], None],
        correction: Tensors | None = None,
    ) -> Trained:
        label, rows = f"Round {number}/{self.rounds}", torch.arange(len(self.data))
        settings = self.round_settings(number)
        return self._train(label, number, base, rows, settings, before_step, None, correction)

    def audition(
        self, base: Tensors, before_step: Callable[[], None], max_epochs: int = 0
    ) -> Trained:
        """Trains alone. An older coordinator sets no `max_epochs` for an `auto` audition."""
        rows = torch.arange(len(self.data)) if self.private else self.split_for_audition()[1]
        training, audition = self.plan.training, self.plan.audition
        changes = audition.model_dump(include={"epochs", "lr", "momentum"}, exclude_none=True)
        until = None
        if self.private:
            changes["epochs"] = self.private.audition_epochs
        elif audition.epochs == "auto":
            until = Convergence(len(rows), training.batch_size, len(self.plan.images.classes))
            changes["epochs"] = min(max_epochs or until.max_epochs, until.max_epochs)
        # FedProx would hold it near the initial model, which says nothing about the data.
        settings = training.model_copy(update=changes | {"fedprox_mu": 0})
        return self._train("Audition", 0, base, rows, settings, before_step, until)

    def epochs(
        self,
        settings: TrainingSettings,
        seed: int,
        before_step: Callable[[], None],
        rows: Tensor,
        views: Views | None,
        epoch_size: int | None = None,
        together: SideBySide | None = None,
        correction: Tensors | None = None,
    ) -> Iterator[float]:
        """Trains the model as it stands, in this client's way, and gives each epoch's loss."""

        def run(before_step: Callable[[], None]) -> Iterator[float]:
            if self.private:
                inputs = self.classifier, self.data, settings, before_step, rows, self.class_weights
                return self.private.train(*inputs, views, is_without_a_fold=epoch_size is not None)
            return train(
                self.classifier,
                self.data,
                settings,
                seed,
                before_step,
                not is_factory(self.plan.model),
                rows=rows,
                epoch_size=epoch_size,
                step=self.step,
                class_weights=self.class_weights,
                views=views,
                together=together,
                correction=correction,
            )

        images = epoch_size or len(rows)
        return self.meter.watch(run, before_step, len(batches(images, settings.batch_size)), images)

    def _train(
        self,
        label: str,
        round_number: int,
        base: Tensors,
        rows: Tensor,
        settings: TrainingSettings,
        before_step: Callable[[], None],
        until: Convergence | None,
        correction: Tensors | None = None,
    ) -> Trained:
        self.load(base)
        layout = Layout.of_model(self.model)
        seed = derive_seed(self.seed, "round", round_number)
        views = self.current_views(before_step)
        base_accuracy = 0 if self.private else self._accuracy_on(rows, seed, views)
        losses: list[float] = []
        start = time.monotonic()
        # Nobody knows beforehand how long an audition takes to converge.
        with self.meter.task_of(0 if until else settings.epochs):
            for loss in self.epochs(
                settings, seed, before_step, rows, views, correction=correction
            ):
                losses.append(loss)
                epoch = f"{len(losses)}" if until else f"{len(losses)}/{settings.epochs}"
                took, start = format_duration(time.monotonic() - start), time.monotonic()
                _logger.info(f"{label}  epoch {epoch}  loss {loss:.4f}  {took}")
                if not math.isfinite(loss) or (until and until.is_reached(losses)):
                    break
        weights = weights_of(self.model)
        try:
            layout.check(weights)
        except UnusableError as problem:
            raise InputError(
                f"Training has changed the form of the model's state dict: {problem}. Its tensors "
                "must keep their names, shapes and types. Register a cache with persistent=False."
            ) from None
        diff = without(subtract(weights, base), self.frozen | self.local)
        diff = uncorrected(diff, correction) if correction else diff
        return Trained(diff, [] if self.private else losses, base_accuracy)

    def current_views(self, before_step: Callable[[], None]) -> Views | None:
        """The kept features, which are computed if the backbone is new. None if there are none."""
        if not self._may_keep_features:
            return None
        classifier, start = self.classifier, time.monotonic()
        try:
            if self.step:
                raise NoCutError("a training step of your own is given the images")
            images = self.private.samples if self.private else len(self.data)
            count = count_views(classifier, self.frozen, self.plan, images)
            if not self._views or self._views.are_stale:
                seed = None if self.private else derive_seed(self.seed, "views")
                self._views = Views(classifier, self.data.x, count, seed)
            if not self._views.are_computed:
                _logger.info(describe(classifier, count, len(self.data)))
                self._views.compute(before_step)
                _logger.info(f"The features took {format_duration(time.monotonic() - start)}.")
        except NoCutError as refusal:
            self._may_keep_features, self._views = False, None
            _logger.info(describe_refusal(refusal))
        return self._views

    def _accuracy_on(self, rows: Tensor, seed: int, views: Views | None) -> float:
        random = torch.Generator().manual_seed(seed)
        count = min(_ACCURACY_IMAGES, max(_ACCURACY_VALUES // self.data.x[0].numel(), 1))
        probe, classifier = (
            rows[torch.randperm(len(rows), generator=random)[:count]],
            self.classifier,
        )
        if views:
            logits = classifier.predict_from(views.features[probe])
        else:
            logits = classifier.predict(self.data.x[probe])
        fraction = ACCURACY.statistic(classifier.task, logits, self.data.y[probe]).value
        # In full, the fraction would give away the number of images.
        return round(fraction * _COARSE_STEPS) / _COARSE_STEPS if self.plan.epsilon else fraction
