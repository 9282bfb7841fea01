"""FedAvg's sum of the open round, which grows while the coordinator waits for the other diffs.

A floating-point sum depends on its order, so a diff is added once all before it in name order are
in. Its weight is the one that it has if every awaited client reports. When the round closes with
other diffs or weights, as after an absence or an enormous diff, the sum starts again from the
stored files. So the step has the same bits as one made at the close, whatever happened before it.
"""

from collections.abc import Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

from torch import Tensor

from fedgant.common.tensors.compression import load_diff
from fedgant.common.tensors.state_dicts import Tensors, form_of
from fedgant.server.aggregation.aggregators import WeightedSum, fedavg_weights
from fedgant.server.logic.state import Round, State
from fedgant.server.storage.blobs import Blobs, DamagedFileError


class RunningSum:
    """Holds one model's worth of memory, and nothing that a restart would miss."""

    def __init__(self, blobs: Blobs, model: Tensors, parameters: Set[str]) -> None:
        """`model` has the form of a step, and so has no frozen tensors."""
        self._blobs = blobs
        self._form = form_of(model)
        self._parameters = parameters
        self._number = 0
        self._names: Sequence[str] = []
        """Of the clients whose diffs the sum is to have."""
        self._added: list[str] = []
        """The hashes of the diffs that it has so far."""
        self._sum = WeightedSum(self._form, [], parameters)

    def can_grow(self, state: State) -> bool:
        round_ = state.open_round
        if not (round_ and round_.diffs and state.settings.federation.aggregator == "mean"):
            return False
        if round_.masking:
            return False
        return round_.number != self._number or any(self._due(round_))

    def grow(self, state: State) -> None:
        """Adds the diffs whose turn has come. It blocks."""
        round_ = state.open_round
        assert round_
        if round_.number != self._number:
            names = sorted({*round_.diffs, *filter(round_.awaits, round_.picked)})
            self._start(round_.number, names, _weights(state, names))
        try:
            self._add_due(round_)
        except DamagedFileError:
            # The close asks for a copy, if that diff still counts then.
            self._start(round_.number, [], [])

    def step(self, state: State, round_: Round) -> dict[str, Tensor]:
        """The step of a round that takes no more diffs. The caller may write over it."""
        names = sorted(round_.diffs)
        weights, first = _weights(state, names), names[: len(self._added)]
        if (weights, [round_.diffs[n].file for n in first]) != (self._sum.weights, self._added):
            self._start(round_.number, names, weights)
        self._names = names
        self._add_due(round_)
        step = self._sum.step
        self._start(0, [], [])
        return step

    def _start(self, number: int, names: Sequence[str], weights: Sequence[float]) -> None:
        self._number, self._names, self._added = number, names, []
        self._sum = WeightedSum(self._form, weights, self._parameters)

    def _due(self, round_: Round) -> Iterator[str]:
        names = takewhile(round_.diffs.__contains__, self._names[len(self._added) :])
        return (round_.diffs[name].file for name in names)

    def _add_due(self, round_: Round) -> None:
        # Checking a file takes as long as adding it, so another core checks the next.
        with ThreadPoolExecutor(1) as thread:
            for path in thread.map(self._blobs.checked, self._due(round_)):
                self._sum.add(load_diff(path, {*self._form}))
                self._added.append(path.stem)


def _weights(state: State, names: Sequence[str]) -> list[float]:
    samples = {name: client.samples for name, client in state.clients.items()}
    return fedavg_weights(samples, names, state.settings.federation)
