"""Making a bundle's file, and ending each of its rounds with FedAvg inside every coalition.

This blocks, so the coordinator runs it off the event loop.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

from fedgant.common.config.settings import Settings
from fedgant.common.models.spectral_norm import with_fitted_vectors
from fedgant.common.seeds import derive_seed
from fedgant.common.tensors.bundles import bundled, capacity, model_in, names_in
from fedgant.common.tensors.compression import load_diff
from fedgant.common.tensors.state_dicts import (
    Tensors,
    add,
    norm,
    parameter_names,
    stream,
    weights_of,
    without,
)
from fedgant.server.aggregation.aggregators import aggregate, fedavg_weights
from fedgant.server.aggregation.server_optimizer import ServerSgd
from fedgant.server.free_riders.copying import CopyCheck, SentDiff, Sums
from fedgant.server.logic.events import BundleAveraged, BundleOpened
from fedgant.server.logic.retraining import OpenBundle
from fedgant.server.logic.retraining_state import Bundle, clients_of
from fedgant.server.logic.state import State
from fedgant.server.storage.blobs import Blobs

_MAX_NORM = 1e37
"""A larger model may overflow when it is compressed, and clients refuse one that is not finite."""


def is_cheap(settings: Settings, model: nn.Module, frozen: Set[str]) -> bool:
    """Whether only a small head is trained, on features that the clients may keep."""
    sizes = {name: tensor.nbytes for name, tensor in weights_of(model).items()}
    trained = sum(size for name, size in sizes.items() if name not in frozen)
    return bool(settings.training.views) and trained <= 0.05 * sum(sizes.values())


def _aggregate(
    state: State, model: Tensors, parameters: Set[str], diffs: Mapping[str, Path]
) -> Tensors:
    samples = {name: client.samples for name, client in state.clients.items()}
    federation = state.settings.federation
    if federation.lambda_:
        # The run's own would give a small coalition a small step.
        federation = federation.model_copy(update={"lambda_": 1 / len(diffs)})
    return aggregate(model, parameters, diffs, samples, federation)


class BundleMaker:
    """Stores the models of each step of a bundle, without their frozen tensors."""

    def __init__(self, blobs: Blobs, model: nn.Module, frozen: Set[str]) -> None:
        self._blobs = blobs
        self._model = model
        self._frozen = frozen
        self._parameters = parameter_names(model)
        self._capacity = capacity(without(weights_of(model), frozen))
        self._checks: dict[int, CopyCheck] = {}

    def open(self, state: State, step: OpenBundle) -> BundleOpened:
        """A client alone has its solo model, and every other coalition the starting one.

        In a private run, they have the aggregate of their solo models instead.
        """
        whole, members = self._start(state), state.retrained_members()
        start = without(whole, self._frozen)

        def model_of(coalition: int) -> Tensors:
            clients = clients_of(coalition, members)
            if not clients or (clients[1:] and state.bundle_rounds):
                return start
            solos = {n: self._blobs.checked(state.clients[n].solos[step.fold]) for n in clients}
            if clients[1:]:
                mean = _aggregate(state, start, self._parameters, solos)
                model = self._fitted(whole, ServerSgd().apply(start, mean))
            else:
                model = add(start, without(load_diff(solos[clients[0]]), self._frozen))
            return model if norm(model) < _MAX_NORM else start

        coalitions = step.coalitions[: self._capacity]
        file = self._blobs.put(stream(bundled(dict(enumerate(map(model_of, coalitions))))))
        return BundleOpened(fold=step.fold, coalitions=coalitions, clients=step.clients, file=file)

    def average(self, state: State, bundle: Bundle) -> BundleAveraged:
        """A coalition is lost if one of its clients sent nothing, or if it has diverged."""
        before, start = load_file(self._blobs.checked(bundle.file)), self._start(state)
        diffs = {name: self._blobs.checked(file) for name, file in bundle.files.items()}
        after: dict[int, Tensors] = {}
        local = {*state.charter.local}
        for slot, clients in bundle.slots.items():
            model = model_in(before, slot)
            if len(clients) > 1:
                if not diffs.keys() >= {*clients}:
                    continue
                named = bundled({slot: without(model, local)})
                parameters = names_in([slot], self._parameters)
                sent = {name: diffs[name] for name in clients}
                step = model_in(_aggregate(state, named, parameters, sent), slot)
                model = model | ServerSgd().apply(model, step)
                if not norm(model) < _MAX_NORM:
                    continue
                model = self._fitted(start, model)
            after[slot] = model
        lost = tuple(slot for slot in bundle.slots if slot not in after)
        copying = self._measure_copying(state, bundle, before, after.keys(), diffs)
        file = self._blobs.put(stream(bundled(after)))
        return BundleAveraged(file=file, lost=lost, copying=copying)

    def _fitted(self, start: Tensors, model: Tensors) -> dict[str, Tensor]:
        fitted = with_fitted_vectors(self._model, {**start, **model})
        return {name: fitted[name] for name in model}

    def _measure_copying(
        self,
        state: State,
        bundle: Bundle,
        before: Tensors,
        kept: Set[int],
        files: Mapping[str, Path],
    ) -> dict[str, Sums]:
        samples = {name: client.samples for name, client in state.clients.items()}
        federation = state.settings.federation
        is_by_count = federation.aggregator == "mean" and not federation.lambda_

        def sent(slot: int, clients: Sequence[str]) -> Iterator[SentDiff]:
            by_count = fedavg_weights(samples, clients, federation)
            names = names_in([slot], self._parameters)
            for name, weight in zip(clients, by_count, strict=True):
                diff = model_in(load_diff(files[name], names), slot)
                yield name, weight if is_by_count else 1 / len(clients), diff

        trained = {s: clients for s, clients in bundle.slots.items() if clients[1:] and s in kept}
        late = {n for n in files if state.clients[n].has_late_solos and bundle.rounds_left == 1}
        models = ((model_in(before, slot), sent(slot, trained[slot])) for slot in trained)
        return self._copy_check(state, bundle.fold).measure(models, late)

    def _copy_check(self, state: State, fold: int) -> CopyCheck:
        if fold not in self._checks:
            clients = [state.clients[name] for name in state.retrained_clients()]
            check = CopyCheck(
                self._start(state),
                # The last round's, even if an earlier one is kept, since it lags behind least.
                load_file(self._blobs.checked(state.model)),
                ((c.name, load_diff(self._blobs.checked(c.solos[fold]))) for c in clients),
                {client.name: client.samples for client in clients},
                self._parameters - self._frozen - {*state.charter.local},
                derive_seed(0, *(client.solos[fold] for client in clients)),
            )
            self._checks = {fold: check}
        return self._checks[fold]

    def _start(self, state: State) -> Tensors:
        return load_file(self._blobs.checked(state.charter.initial_model))
