"""Inspects a round's diffs against what each client already had, which is kept as sketches."""

import math
from collections.abc import Iterator, Mapping, Sequence

from safetensors import safe_open
from torch import nn

from fedgant.common.compression import SCALES, expand
from fedgant.common.tensors import Tensors, encode
from fedgant.server.aggregation.inspection import (
    can_show_a_pattern,
    inspect,
    sketch,
    watched_layers,
)
from fedgant.server.logic.events import Inspection
from fedgant.server.logic.state import REMEMBERED_ROUNDS, Round, State
from fedgant.server.storage.blobs import Blobs

_BASE = "base"
_MIN_MOVEMENT = 1e-4
"""When the model moves by less than this part of itself, honest diffs repeat themselves too."""


class Inspector:
    def __init__(self, blobs: Blobs, model: nn.Module) -> None:
        self._blobs = blobs
        self._layers = watched_layers(model)
        self._unjudged = {} if can_show_a_pattern(model) else {"pattern": None}

    def inspect_round(self, state: State, round_: Round) -> tuple[dict[str, Inspection], str]:
        """Gives the findings, and the file in which it has stored the round's sketches."""
        earlier = state.rounds[: round_.number - 1]
        recent = [r for r in earlier[-REMEMBERED_ROUNDS:] if r.sketches]
        base = self._sketch_of(round_.base_model)
        diffs = {name: self._sketch_of(diff.file) for name, diff in round_.diffs.items()}
        models = [self._sketch_of(state.charter.initial_model), base]
        models += [self._recall(r, _BASE) for r in recent]
        last_reports = {name: r for r in earlier for name in r.diffs}
        inspections = {}
        if not recent or _movement(models[-1], base) >= _MIN_MOVEMENT:
            for name, diff in diffs.items():
                reports = [r for r in recent if name in r.diffs]
                if not reports and name in last_reports:
                    reports = [last_reports[name]]
                if found := inspect(diff, [*models, *self._own(state, name, reports)]):
                    inspections[name] = found.model_copy(update=self._unjudged)
        return inspections, self._store({_BASE: base} | {_key(n): d for n, d in diffs.items()})

    def _own(self, state: State, name: str, reports: Sequence[Round]) -> Iterator[Tensors]:
        if audition := state.clients[name].audition:
            yield self._sketch_of(audition.file)
        yield from (self._recall(r, _key(name)) for r in reports if r.sketches)

    def _sketch_of(self, file: str) -> Tensors:
        with safe_open(self._blobs.path(file), "pt") as weights:
            names = {*self._layers, *(layer + SCALES for layer in self._layers)}
            held = {name: weights.get_tensor(name) for name in sorted(names & {*weights.keys()})}
        return sketch(expand(held))

    def _store(self, sketches: Mapping[str, Tensors]) -> str:
        grids = {f"{key}\n{n}": grid for key, part in sketches.items() for n, grid in part.items()}
        return self._blobs.put(encode(grids))

    def _recall(self, round_: Round, key: str) -> Tensors:
        assert round_.sketches
        with safe_open(self._blobs.path(round_.sketches), "pt") as grids:
            return {layer: grids.get_tensor(f"{key}\n{layer}") for layer in self._layers}


def _key(name: str) -> str:
    return f"diff {name}"


def _movement(before: Tensors, after: Tensors) -> float:
    step = math.hypot(*(float((after[name] - before[name]).norm()) for name in after))
    size = math.hypot(*(float(grid.norm()) for grid in after.values()))
    return step / size if size else 0
