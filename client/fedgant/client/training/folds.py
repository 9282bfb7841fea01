"""A client's part in retraining: it trains models without one fold, and tests them on that fold."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from fedgant.client.training.linear_heads import WIDTH, LinearHead, SideBySide
from fedgant.client.training.local_layers import fitting
from fedgant.client.training.trainer import Trainer
from fedgant.client.training.views import Views
from fedgant.common import logs
from fedgant.common.data.folds import Folds
from fedgant.common.data.images import Images
from fedgant.common.errors import is_out_of_memory
from fedgant.common.models.cut import NoCutError
from fedgant.common.seeds import derive_seed
from fedgant.common.tensors.state_dicts import (
    Tensors,
    add,
    first_non_finite,
    norm,
    subtract,
    weights_of,
    without,
)

_logger = logs.get_logger(__name__)


class FoldTrainer:
    """Trains and tests coalitions' models. `before_step` may raise, to give the work up.

    It uses the trainer's model, so use up what `logits` yields before anything else does.
    """

    def __init__(self, trainer: Trainer, held_out: Images | None) -> None:
        self._trainer, self._held_out, plan = trainer, held_out, trainer.plan
        self._folds = Folds.of_run(trainer.data, held_out, plan)
        self._views: Views | None = None
        self._head: LinearHead | None = None
        for warning in self._folds.warnings(plan.images.classes):
            _logger.warning(f"Warning: {warning}")

    def solo(self, fold: int, start: Tensors, before_step: Callable[[], None]) -> Tensors:
        """The diff from `start` after all the planned rounds, with no other client."""
        self._trainer.load(start)
        model = first = dict(without(start, self._trainer.frozen))
        private = self._trainer.private
        numbers = private.solo_rounds if private else range(1, self._trainer.plan.rounds + 1)
        with self._trainer.meter.task_of(len(numbers) * self._trainer.round_settings(1).epochs):
            for number in numbers:
                model = add(model, self.train(fold, number, [model], before_step)[0])
                if first_non_finite(model):
                    break
        return dict(subtract(model, first))

    def train(
        self,
        fold: int,
        round_number: int,
        models: Sequence[Tensors],
        before_step: Callable[[], None],
    ) -> Sequence[Tensors]:
        """Each model's diff in one round, from the same batches. Equal models share one diff."""
        if len(models) > 1 and _agree(models, models[0]):
            return [*self.train(fold, round_number, models[:1], before_step)] * len(models)
        trainer, head = self._trainer, self._prepare(models, before_step)
        epochs = partial(
            trainer.epochs,
            settings := trainer.round_settings(round_number),
            derive_seed(trainer.seed, "fold", fold, "round", round_number),
            before_step,
            self._folds.training_rows(fold),
            self._views,
            # As many steps as a real round, or the models would learn less than the real one.
            len(trainer.data),
        )
        if not head or trainer.private:
            with trainer.meter.task_of(len(models) * settings.epochs):
                return [self._train_one(model, epochs()) for model in models]
        layers, firsts = [], range(0, len(models), WIDTH)
        with trainer.meter.task_of(len(firsts) * settings.epochs):
            for first in firsts:
                together = SideBySide(head, models[first : first + WIDTH])
                list(epochs(together))
                layers += together.models()
        return [dict(subtract({**m, **layer}, m)) for m, layer in zip(models, layers, strict=True)]

    def test_set(self, fold: int) -> tuple[Tensor, Tensor | None]:
        """The labels of the fold's images, and their groups if any belong together."""
        return self._folds.test_set(fold)

    def logits(
        self, fold: int, models: Sequence[Tensors], before_step: Callable[[], None]
    ) -> Iterator[Tensor]:
        """Each model's answers for the fold's images, on the CPU."""
        classifier, (own, held) = self._trainer.classifier, self._folds.test_rows(fold)
        if not len(own) + len(held):
            yield from (torch.empty(0, len(classifier.images.classes)) for _ in models)
            return
        if self._trainer.local:
            models = [self._fitted(fold, model, before_step) for model in models]
        head = self._prepare(models, before_step)
        features = self._features(own, held)
        if head and features is not None:
            classifier.eval()
            inputs = torch.cat([head.inputs(b) for b in features.split(classifier.batch_size)])
            yield from (head.logits(inputs, model) for model in models)
            return
        for model in models:
            before_step()
            self._trainer.load(model)
            if features is not None:
                yield classifier.predict_from(features)
            else:
                yield torch.cat([*map(classifier.predict, self._batches(own, held, before_step))])

    def _fitted(self, fold: int, model: Tensors, before_step: Callable[[], None]) -> Tensors:
        """With local layers that are fitted afresh, whether or not this site trained the model.

        A coalition is then worth what its shared layers are, and being in it gives no head start.
        """
        rows = self._folds.training_rows(fold)
        diff = self._train_one(model, fitting(self._trainer, rows, before_step))
        return add(model, {name: diff[name] for name in self._trainer.local})

    def _prepare(
        self, models: Sequence[Tensors], before_step: Callable[[], None]
    ) -> LinearHead | None:
        """Brings the kept features up to date. Gives the head if the models differ in no more."""
        trainer = self._trainer
        if not (trainer.frozen and models):
            return None
        # Features are checked against the logits, which a diverged model does not have.
        trainer.load(tamest := min(models, key=_size))
        if (views := trainer.current_views(before_step)) is not self._views:
            self._views, self._head = views, None
            if views and len(views.features):
                self._head = LinearHead.find(trainer.classifier, trainer.frozen, views.features[:2])
                trainer.load(tamest)
        head = self._head
        return head if head and _agree(models, tamest.keys() - head.names) else None

    def _train_one(self, model: Tensors, losses: Iterator[float]) -> Tensors:
        trainer = self._trainer
        trainer.load(model)
        try:
            all(map(math.isfinite, losses))
        # A user's loss may refuse NaN, and one diverged coalition must not end this client.
        except (RuntimeError, ValueError, AssertionError) as error:
            trained = without(weights_of(trainer.model), trainer.frozen)
            if is_out_of_memory(error) or not first_non_finite(trained):
                raise
        return dict(subtract(without(weights_of(trainer.model), trainer.frozen), model))

    def _features(self, own: Tensor, held: Tensor) -> Tensor | None:
        """Those of the unaugmented test images, if they are all kept."""
        if not self._views:
            return None
        if not (self._held_out and len(held)):
            return self._views.features[own]
        with suppress(NoCutError):
            if (kept := self._trainer.classifier.kept_features(self._held_out.x)) is not None:
                return torch.cat([self._views.features[own], kept[held]])
        return None

    def _batches(
        self, own: Tensor, held: Tensor, before_step: Callable[[], None]
    ) -> Iterator[Tensor]:
        """The test images, a few at a time, since a fold may be too large to copy."""
        for images, rows in ((self._trainer.data, own), (self._held_out, held)):
            if images and len(rows):
                for batch in rows.split(self._trainer.classifier.batch_size):
                    before_step()
                    yield images.x[batch]


def _agree(models: Sequence[Tensors], names: Iterable[str]) -> bool:
    return all(torch.equal(models[0][name], other[name]) for name in names for other in models[1:])


def _size(model: Tensors) -> float:
    return size if math.isfinite(size := norm(model)) else math.inf
