"""`scoring.method: votes`: each member's share and interval, from its auditions' votes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.seeds import derive_seed
from fedgant.server.logic.members import members_of
from fedgant.server.scoring import warnings
from fedgant.server.scoring.measurements import Findings, Logits
from fedgant.server.scoring.participation import ClientHistory
from fedgant.server.scoring.shapley import MAX_EXACT_PLAYERS, Coalition, Estimator
from fedgant.server.scoring.valuation import ByClass, MemberValue, Valuation
from fedgant.server.scoring.vote_errors import Doubts, Estimate, estimate_shares, plain_shares
from fedgant.server.scoring.votes import VotingGame, image_weights, informedness, member_logits

METRIC = "balanced-accuracy"
_IMAGES_FOR_GAPS = 500
"""Among many members, the second game is played on about this many, so that it costs little."""


def value_by_votes(
    histories: Sequence[ClientHistory],
    logits: Logits,
    findings: Findings,
    settings: ScoringSettings,
    classes: Sequence[str],
    seed: int,
    estimator: Estimator,
) -> Valuation:
    """Values the members that these auditioned clients form, on the generated test set."""
    auditions = {history.name: logits.clients[history.name].audition for history in histories}
    weights, sizes = image_weights(logits.asked, logits.labels), logits.sizes(logits.asked)
    vote = _Vote(histories, auditions, logits.asked, weights, settings, seed, estimator)
    cases = findings.shared.groups if findings.shared else sizes
    held = warnings.held_classes(histories, settings, len(classes))
    untested = sum(is_held and not size for is_held, size in zip(held, sizes, strict=True))
    tested = len(logits.asked.unique())
    doubts = Doubts(
        torch.tensor(cases),
        vote.gaps(),
        head_start=warnings.skill(findings.head_start or 0, 1 / tested),
        untested=untested / (untested + tested),
        are_auditions_short=warnings.are_auditions_short(histories),
        are_auditions_noisy=any(history.is_private for history in histories),
    )
    estimate = vote.estimate(doubts)
    valuation = vote.valuation(estimate)
    # Undertrained models misread an honest client's samples too.
    checked = () if doubts.are_auditions_short else auditions
    flags = {name: tuple(warnings.flags_on_samples(name, findings)) for name in checked}
    notes = warnings.notes_on_votes(
        valuation, estimate.moved, histories, logits, findings, settings, classes
    )
    return replace(valuation, notes=tuple(notes), flags=flags, class_cases=cases)


def value_on_real_images(
    histories: Sequence[ClientHistory],
    logits: Logits,
    settings: ScoringSettings,
    seed: int,
    estimator: Estimator,
) -> Valuation | None:
    """Values the members in the same way on the real test set, if there is a cross-check."""
    if (labels := logits.test_labels) is None:
        return None
    real = {name: x for name, own in logits.clients.items() if (x := own.on_test_data) is not None}
    vote = _Vote(histories, real, labels, image_weights(labels), settings, seed, estimator)
    # The report has no interval for these shares, so the gaps are not worked out.
    return vote.valuation(vote.estimate(Doubts(torch.bincount(labels), gaps=torch.zeros(1))))


class _Vote:
    """The members' voting game on one test set, with their Shapley values on each image."""

    def __init__(
        self,
        histories: Sequence[ClientHistory],
        logits: Mapping[str, Tensor],
        labels: Tensor,
        weights: Tensor,
        settings: ScoringSettings,
        seed: int,
        estimator: Estimator,
    ) -> None:
        self._labels, self._weights = labels, weights
        self._estimator, self._seed = estimator, derive_seed(seed, "shapley")
        self._members = members_of(logits, settings.owners)
        self._everyone = (1 << len(self._members)) - 1
        count_of = {history.name: history.weight for history in histories}
        counts = [[count_of[name] for name in member.clients] for member in self._members]
        self._logits = [
            member_logits([logits[name] for name in member.clients], own, weights)
            for member, own in zip(self._members, counts, strict=True)
        ]
        by_count, equal = [sum(own) for own in counts], [1.0] * len(counts)
        says = by_count if settings.weigh_by_count else equal
        self._other_says = equal if settings.weigh_by_count else by_count
        self._game = VotingGame.of(self._logits, labels, says, informedness)
        self._by_image = estimator(self._game, len(counts), self._seed)

    def gaps(self) -> Tensor:
        """How far each share moves between equal votes and votes that are weighed by count."""
        members = len(self._members)
        step = max(len(self._labels) // _IMAGES_FOR_GAPS, 1) if members > MAX_EXACT_PLAYERS else 1
        logits, weights = [own[::step] for own in self._logits], self._weights[::step]
        game = VotingGame.of(logits, self._labels[::step], self._other_says, informedness)
        other = self._estimator(game, members, self._seed)
        return plain_shares(other @ weights) - plain_shares(self._by_image[:, ::step] @ weights)

    def estimate(self, doubts: Doubts) -> Estimate:
        alone = (1 << place for place in range(len(self._members)))
        gain = max(map(self._value_of, [*alone, self._everyone])) - self._value_of(0)
        return estimate_shares(self._by_image, self._labels, self._weights, gain, doubts)

    def valuation(self, estimate: Estimate) -> Valuation:
        everyone = self._everyone
        values = [
            MemberValue(
                member,
                float(estimate.shares[place]),
                (float(estimate.lows[place]), float(estimate.highs[place])),
                float(self._by_image[place] @ self._weights),
                alone=self._value_of(1 << place),
                classes_alone=self._classes_of(1 << place),
                without=self._value_of(everyone ^ 1 << place),
                classes_without=self._classes_of(everyone ^ 1 << place),
            )
            for place, member in enumerate(self._members)
        ]
        together, at_start = self._value_of(everyone), self._value_of(0)
        return Valuation(METRIC, values, together, at_start, self._classes_of(everyone))

    def _value_of(self, coalition: Coalition) -> float:
        return float(self._game(coalition) @ self._weights)

    def _classes_of(self, coalition: Coalition) -> ByClass:
        labels, weights, classes = self._labels, self._weights, self._logits[0].shape[1]
        right = torch.bincount(labels, self._game(coalition) * weights, classes).tolist()
        totals = torch.bincount(labels, weights, classes).tolist()
        return [part / total if total else None for part, total in zip(right, totals, strict=True)]
