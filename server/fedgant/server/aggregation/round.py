"""The coordinator's tensor work. It blocks, so it is run off the event loop."""

import threading
import time
from collections.abc import Set

import torch
from safetensors.torch import load_file
from torch.nn import functional

from fedgant.common.data.images import Images
from fedgant.common.errors import FedgantError
from fedgant.common.models.classifier import Classifier, accuracy
from fedgant.common.tensors import state_dicts
from fedgant.common.tensors.compression import load_diff
from fedgant.common.tensors.state_dicts import stream
from fedgant.server.aggregation.aggregators import (
    dropped_at_each_end,
    fedavg,
    fedavg_weights,
    trimmed_mean,
)
from fedgant.server.aggregation.divergence import DivergedError, check_health, probe_images
from fedgant.server.free_riders.sketches import Inspector
from fedgant.server.logic.events import Evaluation, Inspection, RoundClosed, RunScored
from fedgant.server.logic.state import Round, State
from fedgant.server.results import Scorer
from fedgant.server.scoring.evaluate import Show
from fedgant.server.storage.folders import RunFolder


class Workshop:
    def __init__(
        self,
        folder: RunFolder,
        classifier: Classifier,
        test: Images | None,
        frozen: Set[str] = frozenset(),
    ) -> None:
        self._folder = folder
        self._blobs = folder.blobs
        self._classifier = classifier
        self._test = test
        self._frozen = frozen
        self._parameters = state_dicts.parameter_names(classifier.model)
        self._inspector = Inspector(folder.blobs, classifier.model)
        self._initial_norm: float | None = None
        self._abandoned = threading.Event()
        # All long work passes through the model, so this is where it can be stopped.
        classifier.register_forward_pre_hook(lambda *_: self._stop_if_abandoned())

    def abandon(self) -> None:
        self._abandoned.set()

    def _stop_if_abandoned(self) -> None:
        if self._abandoned.is_set():
            raise FedgantError("The coordinator is stopping.")

    def close_round(self, state: State, round_: Round, bytes_down: int) -> RoundClosed:
        model, evaluation = self._aggregate(state, round_)
        inspections: dict[str, Inspection] = {}
        sketches = None
        if state.settings.scoring.enabled:
            inspections, sketches = self._inspector.inspect_round(state, round_)
        return RoundClosed(
            model=model,
            evaluation=evaluation,
            bytes_down=bytes_down,
            at=time.time(),
            inspections=inspections,
            sketches=sketches,
        )

    def _aggregate(self, state: State, round_: Round) -> tuple[str, Evaluation | None]:
        """Stores the round's new global model, and gives its name and test results."""
        if self._initial_norm is None:
            initial = self._blobs.path(state.charter.initial_model)
            self._initial_norm = self._weights_norm(load_file(initial))
        base = self._blobs.path(round_.base_model)
        model = load_file(base)
        model |= self._combine(state, round_, state_dicts.without(model, self._frozen))
        if name := state_dicts.first_non_finite(model):
            raise DivergedError(round_.number, f"the new model's {name} holds NaN or infinity")
        logits, evaluation = self._evaluate(model)
        growth = self._weights_norm(model) / self._initial_norm if self._initial_norm else 1
        check_health(round_, logits, evaluation, growth, lambda: self._evaluate(load_file(base))[0])
        return self._blobs.put(stream(model)), evaluation

    def _combine(
        self, state: State, round_: Round, base: state_dicts.Tensors
    ) -> state_dicts.Tensors:
        federation, reporters = state.settings.federation, sorted(round_.diffs)
        diffs = [self._blobs.path(round_.diffs[name].file) for name in reporters]
        if federation.aggregator != "mean":
            return trimmed_mean(base, diffs, dropped_at_each_end(len(diffs), federation))
        samples = {name: client.samples for name, client in state.clients.items()}
        weights = fedavg_weights(samples, reporters, federation)
        return fedavg(base, map(load_diff, diffs), weights, self._parameters)

    def _evaluate(self, model: state_dicts.Tensors) -> tuple[torch.Tensor, Evaluation | None]:
        self._classifier.model.load_state_dict(model)
        if not self._test:
            return self._classifier.predict(probe_images(self._classifier.images)), None
        logits = self._classifier.predict(self._test.x)
        loss = float(functional.cross_entropy(logits, self._test.y))
        return logits, Evaluation(accuracy=accuracy(logits, self._test.y), loss=loss)

    def _weights_norm(self, model: state_dicts.Tensors) -> float:
        return state_dicts.norm({name: model[name] for name in model.keys() & self._parameters})

    def conclude(self, state: State, show: Show) -> RunScored:
        scorer = Scorer(self._folder, self._classifier, self._test, show)
        return scorer.score_into(self._folder, state.settings.scoring, official=True)
