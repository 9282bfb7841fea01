"""From the sites' reports to each member's share and interval. server/README.md has the rules."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from fedgant.common.documents.report import Notice
from fedgant.common.evaluation.intervals import Floats
from fedgant.common.privacy.noisy_metrics import MOST_NOISE
from fedgant.common.privacy.noisy_reports import Bands
from fedgant.server.logic.members import Member, names_of
from fedgant.server.scoring.retraining.audit import FEWEST_TESTERS, Audit, audit
from fedgant.server.scoring.retraining.game import Game
from fedgant.server.scoring.retraining.noisy_game import NoisyGame
from fedgant.server.scoring.retraining.pooling import Tested
from fedgant.server.scoring.retraining.uncertainty import Split, split
from fedgant.server.scoring.valuation import ByClass, MemberValue, Valuation

__all__ = ["Tested", "value_by_retraining"]

_FEW_IMAGES = 30
_UNCONFIRMED = 0.25
"""Of an equal share."""


def value_by_retraining(
    members: Sequence[Member],
    tested: Sequence[Tested],
    metric: str,
    classes: Sequence[str],
    seed: int,
    is_untrained: bool = False,
    bands: Bands | None = None,
) -> Valuation:
    """Values the members by what the coalitions that they are in reach on the sites' folds.

    `is_untrained` says that the starting model's head is random. A private run has `bands`.
    """
    game = (
        NoisyGame(members, tested, bands, is_untrained)
        if bands
        else Game(members, tested, metric, is_untrained)
    )
    if isinstance(game, NoisyGame) and game.is_swamped:
        equal = [MemberValue(member, 1 / len(members), (0, 1), 0) for member in members]
        return Valuation(metric, equal, notes=(Notice.of("shares-swamped"),))
    if not game.is_measured:
        return Valuation(metric, notes=(Notice.of("nothing-measured"),))
    audited = audit(game)
    shares = split(game, audited, seed)
    figures = (_NoisyFigures if bands else _Figures)(game, audited.weighting)
    everyone = (1 << len(members)) - 1
    values = [
        MemberValue(
            member,
            float(shares.shares[k]),
            (float(shares.low[k]), float(shares.high[k])),
            float(audited.shapley[k]),
            figures.value(1 << k),
            figures.value(everyone ^ 1 << k),
            figures.by_class(1 << k),
            figures.by_class(everyone ^ 1 << k),
        )
        for k, member in enumerate(members)
    ]
    flags = {
        client: own
        for k, member in enumerate(members)
        for client in member.clients
        if (own := tuple(_flags(game, client, audited.disagrees[k])))
    }
    return Valuation(
        metric,
        values,
        together=figures.value(everyone),
        at_start=figures.value(0),
        classes_together=figures.by_class(everyone),
        notes=(*_on_classes(game, classes), *_on_shares(game, audited, shares)),
        flags=flags,
        class_cases=None if bands else (audited.weighting @ game.own).tolist(),
    )


class _Figures:
    """What a coalition was measured to reach, over the folds that have it. None if none has."""

    def __init__(self, game: Game, weighting: Floats) -> None:
        self._game, self._values = game, game.values(weighting[None])[0]
        self._weighting = weighting

    @cached_property
    def _found(self) -> Floats:
        return np.concatenate([fold.found(self._weighting) for fold in self._game.folds])

    @cached_property
    def _own(self) -> Floats:
        return np.array([self._weighting @ fold.own for fold in self._game.folds])

    def value(self, coalition: int) -> float | None:
        rows = self._game.rows_of(coalition)
        return float(self._values[rows].mean().clip(0, 1)) if rows.any() else None

    def by_class(self, coalition: int) -> ByClass | None:
        if not (rows := self._game.rows_of(coalition)).any():
            return None
        found, own = self._found[rows].sum(0), self._own[self._game.fold_of[rows]].sum(0)
        pairs = zip(found.tolist(), own.tolist(), strict=True)
        return [min(hits / images, 1.0) if images else None for hits, images in pairs]


class _NoisyFigures(_Figures):
    """A value that the noise swamps is None, and there is nothing by class."""

    @cached_property
    def _influences(self) -> Floats:
        return self._game.influences(self._weighting)

    def value(self, coalition: int) -> float | None:
        rows = self._game.rows_of(coalition)
        is_clear = rows.any() and np.linalg.norm(self._influences[:, rows].mean(1)) <= MOST_NOISE
        return super().value(coalition) if is_clear else None

    def by_class(self, coalition: int) -> None:
        return None


def _flags(game: Game, client: str, disagrees: bool) -> Iterator[Notice]:
    if client in game.absent:
        yield Notice.of("tests-missed")
    if disagrees:
        yield Notice.of("tests-disagree", is_audited=game.generated is not None)


def _on_classes(game: Game, classes: Sequence[str]) -> Iterator[Notice]:
    if isinstance(game, NoisyGame):
        yield Notice.of("shares-under-noise")
        if hidden := [name for name, has in zip(classes, game.is_counted, strict=True) if not has]:
            yield Notice.of("classes-swamped", classes=hidden)
        return
    counts = zip(classes, game.own.sum(0).tolist(), strict=True)
    if sizes := {name: int(count) for name, count in counts if 0 < count < _FEW_IMAGES}:
        yield Notice.of("few-test-images", sizes=sizes)


def _on_shares(game: Game, audited: Audit, shares: Split) -> Iterator[Notice]:
    if (count := len(game.members)) == 1:
        return
    if (measured := len(set(game.coalitions) - {0})) < (1 << count) - 1:
        yield Notice.of("coalitions-estimated", measured=measured)
    if shares.evidence < 1:
        yield Notice.of("no-clear-gain")
    elif shares.is_unclear:
        yield Notice.of("differences-unclear")
    is_noisy = isinstance(game, NoisyGame)
    has_none = (game.belongs @ game.images == 0) & ~game.is_absent
    if not is_noisy and (members := names_of(game.members, has_none)):
        yield Notice.of("no-test-images", members=members)
    # The noise alone may make a member's own tests look better than the others'.
    least = _UNCONFIRMED / count + is_noisy * (shares.high - shares.low) / 2
    if game.testers < FEWEST_TESTERS:
        yield Notice.of("too-few-testers")
    elif members := names_of(game.members, audited.unconfirmed > least):
        yield Notice.of("own-tests-unconfirmed", members=members)
