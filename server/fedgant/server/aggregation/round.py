"""Closing a round: aggregating its diffs, stepping the model, and testing the result.

This blocks, so the coordinator runs it off the event loop.
"""

from collections.abc import Set
from dataclasses import replace
from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor

from fedgant.common.config.settings import FederationSettings
from fedgant.common.data.images import Images
from fedgant.common.evaluation.metrics import value_of
from fedgant.common.evaluation.sums import Sums
from fedgant.common.metrics import MetricValues, measure
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.spectral_norm import with_fitted_vectors
from fedgant.common.tensors.state_dicts import (
    Tensors,
    add,
    first_non_finite,
    load_weights,
    norm,
    parameter_names,
    stream,
    trained_parameters,
    weights_of,
    without,
)
from fedgant.server.aggregation.aggregators import aggregate
from fedgant.server.aggregation.divergence import DivergedError, check_health, probe_images
from fedgant.server.aggregation.masked_sum import MaskedSum
from fedgant.server.aggregation.publishing import publish
from fedgant.server.aggregation.running_sum import RunningSum
from fedgant.server.aggregation.scaffold import Corrections
from fedgant.server.aggregation.server_optimizer import make_server_optimizer
from fedgant.server.free_riders.sketches import Inspector
from fedgant.server.logic.events import Inspection, RoundClosed
from fedgant.server.logic.state import TEST_METRIC, Round, State
from fedgant.server.storage.blobs import Blobs

_MOMENTS = "moments"
"""The server optimizer's file in `State.server_state`."""


class RoundCloser:
    """Turns a round's diffs into the next global model, and tests that model."""

    def __init__(
        self,
        blobs: Blobs,
        federation: FederationSettings,
        classifier: Classifier,
        test: Images | None,
        frozen: Set[str] = frozenset(),
    ) -> None:
        self._blobs = blobs
        self._classifier = classifier
        self._test = test
        self._frozen = frozen
        self._parameters = parameter_names(classifier.model)
        self._optimizer = federation.server_optimizer
        self.corrections = Corrections(blobs, trained_parameters(classifier.model, frozen))
        sent = without(weights_of(classifier.model), frozen)
        self.running_sum = RunningSum(blobs, sent, self._parameters)
        self.masked_sum = MaskedSum(blobs, sent, self._parameters)
        self._inspector = Inspector(blobs, classifier.model)
        self._initial_norm: float | None = None
        self._tested: Tensor | None = None
        """The images, once the model has its frozen tensors. Their features are kept with them."""
        self.test_logits: dict[str, Tensor] = {}
        """Of the latest model, under its hash, so that the result need not run it again."""

    def close(self, state: State, round_: Round) -> RoundClosed:
        """Stores the round's new global model, and gives the event that names it."""
        base = self._load(round_.base_model)
        step: Tensors
        if round_.masking:
            step, means = self.masked_sum.step(state, round_)
            round_ = replace(round_, train_loss=means.loss, client_accuracy=means.accuracy)
        else:
            step = self._step(state, round_, base)
        model, moments, step_sketch = self._next_model(state, round_, base, step)
        del base, step
        try:
            test = partial(self._test_and_check, state, round_, model)
            stored, (evaluation, logits) = self._blobs.put_beside(stream(model), test)
        except DivergedError as error:
            raise error if self._optimizer.is_fedavg else error.under_server_optimizer() from None
        server_state = {_MOMENTS: self._blobs.put(stream(moments))} if moments else {}
        self.test_logits = {stored: logits} if self._test else {}
        publication = None
        # A client keeps what it pulled for as long as its tasks name the same model.
        if state.settings.compression.model == "sparse" and stored != state.model:
            publication = publish(self._blobs, state, model, self._parameters)
        inspections: dict[str, Inspection] = {}
        sketches = None
        if state.settings.scoring.enabled and not round_.masking:
            inspections, sketches = self._inspector.inspect_round(
                state, round_, self.corrections.of, step_sketch
            )
        return RoundClosed(
            model=stored,
            evaluation=evaluation,
            inspections=inspections,
            sketches=sketches,
            server_state=server_state,
            publication=publication,
            corrected=self.corrections.store_corrected(state, round_),
            train_loss=round_.train_loss,
            client_accuracy=round_.client_accuracy,
        )

    def _next_model(
        self, state: State, round_: Round, base: dict[str, Tensor], step: Tensors
    ) -> tuple[Tensors, Tensors, Tensors]:
        """The new global model, the optimizer's moments, and a sketch of a step that they hide."""
        self.corrections.add_to(step, state, round_)
        step_sketch: Tensors = {}
        if self._optimizer.is_adaptive:
            step = dict(step)
            step_sketch = self._inspector.sketch_of_step(step)
            # Its own moves are bounded, so its model would not show that the clients' has diverged.
            if not self._weights_norm(step) <= self._weights_norm(base):
                self._test_and_check(state, round_, add(base, step))
        moments = self._load(file) if (file := state.server_state.get(_MOMENTS)) else None
        optimizer = make_server_optimizer(self._optimizer, self._parameters, moments)
        model = with_fitted_vectors(self._classifier.model, base | optimizer.apply(base, step))
        return model, optimizer.moments, step_sketch

    def _step(self, state: State, round_: Round, base: Tensors) -> Tensors:
        if state.settings.federation.aggregator == "mean":
            return self.running_sum.step(state, round_)
        return aggregate(
            without(base, self._frozen),
            self._parameters,
            {name: self._blobs.checked(diff.file) for name, diff in round_.diffs.items()},
            {name: client.samples for name, client in state.clients.items()},
            state.settings.federation,
        )

    def _test_and_check(
        self, state: State, round_: Round, model: Tensors
    ) -> tuple[MetricValues | None, Tensor]:
        """Returns the model's metrics on the test set, if any, and its logits.

        Raises if the model has diverged.
        """
        if name := first_non_finite(model):
            raise DivergedError(round_.number, f"the new model's {name} holds NaN or infinity")
        if self._initial_norm is None:
            self._initial_norm = self._weights_norm(self._load(state.charter.initial_model))
        task, classes = self._classifier.task, len(self._classifier.images.classes)
        # Without the sites' local layers, the model's answers would mean nothing.
        logits = torch.empty(0, classes) if state.charter.local else self._logits(model)
        evaluation = measure(task, logits, self._test.y) if self._test else None
        check_health(
            round_,
            logits,
            evaluation,
            growth=self._weights_norm(model) / self._initial_norm if self._initial_norm else 1,
            guessing=task.loss_of_guessing(classes),
            logits_before=lambda: self._logits(self._load(round_.base_model)),
        )
        metric = state.settings.evaluation.metric
        if evaluation and self._test and metric != "accuracy":
            value = value_of(Sums.of(logits, self._test.y, None), metric)
            evaluation |= {} if value is None else {TEST_METRIC: value}
        return evaluation, logits

    def _logits(self, model: Tensors) -> Tensor:
        classifier = self._classifier
        if self._tested is None:
            load_weights(classifier.model, model)
            classifier.keep_features(self._frozen)
            self._tested = self._test.x if self._test else probe_images(classifier.images)
        else:
            load_weights(classifier.model, without(model, self._frozen), strict=not self._frozen)
        return classifier.predict(self._tested)

    def _load(self, model: str) -> dict[str, Tensor]:
        return load_file(self._blobs.checked(model))

    def _weights_norm(self, model: Tensors) -> float:
        return norm({name: model[name] for name in model.keys() & self._parameters})
