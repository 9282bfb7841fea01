"""The second step of scoring: every client's `gant` and `share`, by arithmetic on the logits.

It needs no model and no file, so `fedgant verify` repeats it on an export.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.documents.report import ClientResult, FreeRiderCheck, Notice
from fedgant.common.names import natural_order
from fedgant.common.seeds import derive_seed
from fedgant.server.free_riders.checks import check_coverage
from fedgant.server.logic.state import State
from fedgant.server.scoring import cont, shares, warnings
from fedgant.server.scoring.measurements import ClientLogits, Findings, Logits
from fedgant.server.scoring.participation import ClientHistory, client_histories
from fedgant.server.scoring.shapley import Estimator
from fedgant.server.scoring.votes import VotingGame, image_weights


@dataclass(frozen=True)
class Scores:
    """What a scoring method gives: each client's result, the notes, and the checks' coverage."""

    clients: tuple[ClientResult, ...]
    """Their flags are codes so far. The report adds the words."""
    notes: tuple[Notice, ...] = ()
    free_rider_checks: tuple[FreeRiderCheck, ...] = ()


class _Entry(ClientResult, frozen=False):
    """A client's result while it is being filled in."""


def score_by_votes(
    state: State,
    settings: ScoringSettings,
    logits: Logits | None,
    findings: Findings | None,
    estimator: Estimator,
) -> Scores:
    """A whole run's scores. `logits` and `findings` are None if no client has auditioned."""
    notes = tuple(warnings.notes_on_rounds(state))
    if not settings.enabled:
        return Scores(_unscored(state), notes)
    classes, seed = state.charter.plan.images.classes, state.settings.seed
    scores = score_clients(
        client_histories(state), logits, findings, settings, classes, seed, estimator
    )
    return replace(scores, notes=(*notes, *scores.notes), free_rider_checks=check_coverage(state))


def score_clients(
    histories: Sequence[ClientHistory],
    logits: Logits | None,
    findings: Findings | None,
    settings: ScoringSettings,
    classes: Sequence[str],
    seed: int,
    estimator: Estimator,
) -> Scores:
    everyone = {history.name: _entry_of(history) for history in histories}
    notes = [Notice.of("no-auditions")]
    if logits and findings:
        scored = [history for history in histories if history.histogram]
        entries = [everyone[history.name] for history in scored]
        for entry, history in zip(entries, scored, strict=True):
            _fill_in_gant(entry, history, logits.clients[entry.name], logits.labels, settings)
            entry.flag_codes += tuple(warnings.flags_on_samples(entry.name, findings))
        _fill_in_shares(entries, scored, logits, settings, seed, estimator)
        _fill_in_cross_check(entries, scored, logits, settings, seed, estimator)
        notes = list(warnings.notes_on_scores(entries, logits, findings, settings, classes))
    return Scores(tuple(ClientResult(**vars(entry)) for entry in everyone.values()), tuple(notes))


def shares_on(
    logits: Sequence[Tensor],
    labels: Tensor,
    histories: Sequence[ClientHistory],
    settings: ScoringSettings,
    seed: int,
    estimator: Estimator,
) -> list[float]:
    """Computes the shares on images whose labels are trusted."""
    by_image, _ = _shapley_by_image(logits, labels, histories, settings, seed, estimator)
    return shares.shares(by_image @ image_weights(labels), _participations(histories)).tolist()


def _shapley_by_image(
    logits: Sequence[Tensor],
    labels: Tensor,
    histories: Sequence[ClientHistory],
    settings: ScoringSettings,
    seed: int,
    estimator: Estimator,
) -> tuple[Tensor, Tensor]:
    """The Shapley values, and whether each client is right alone. Both are clients x images.

    Keeping the images apart makes the bootstrap of the intervals cheap.
    """
    counts = [history.weight if settings.weigh_by_count else 1 for history in histories]
    game, players = VotingGame.of(logits, labels, counts), len(histories)
    by_image = estimator(game, players, derive_seed(seed, "shapley"))
    return by_image, torch.stack([game(1 << client) for client in range(players)])


def _participations(histories: Sequence[ClientHistory]) -> Tensor:
    return torch.tensor(
        [history.credit.participation for history in histories], dtype=torch.float64
    )


def _unscored(state: State) -> tuple[ClientResult, ...]:
    return tuple(
        ClientResult(
            name=name,
            samples=state.clients[name].samples,
            rounds_picked=sum(name in round_.picked for round_ in state.rounds),
        )
        for name in sorted(state.clients, key=natural_order)
    )


def _entry_of(history: ClientHistory) -> _Entry:
    return _Entry(
        name=history.name,
        samples=history.samples,
        rounds_picked=history.credit.picked,
        rounds_credited=history.credit.credited,
        rounds_faked=history.credit.faked,
        flag_codes=history.flags,
    )


def _fill_in_gant(
    entry: _Entry,
    history: ClientHistory,
    own: ClientLogits,
    labels: Tensor,
    settings: ScoringSettings,
) -> None:
    histogram = history.histogram or ()
    entry.class_coverage = cont.class_coverage(histogram)
    entry.class_fractions = cont.class_fractions(histogram)
    entry.class_accuracy_audition = cont.class_accuracy(own.audition, labels)
    entry.gant_audition = cont.cont(histogram, entry.class_accuracy_audition)
    if own.last_round is not None:
        entry.class_accuracy_last_round = cont.class_accuracy(own.last_round, labels)
        entry.gant_last_round = cont.cont(histogram, entry.class_accuracy_last_round)
    uses_audition = settings.local_model == "audition"
    entry.gant = entry.gant_audition if uses_audition else entry.gant_last_round


def _fill_in_shares(
    entries: Sequence[_Entry],
    histories: Sequence[ClientHistory],
    logits: Logits,
    settings: ScoringSettings,
    seed: int,
    estimator: Estimator,
) -> None:
    auditions = [logits.clients[history.name].audition for history in histories]
    by_image, alone = _shapley_by_image(
        auditions, logits.asked, histories, settings, seed, estimator
    )
    weights = image_weights(logits.asked, logits.labels)
    shapley, participations = by_image @ weights, _participations(histories)
    for entry, value, accuracy in zip(entries, shapley, alone @ weights, strict=True):
        entry.shapley, entry.audition_accuracy = float(value), float(accuracy)
    parts = shares.shares(shapley, participations).tolist()
    if not any(parts):
        return
    intervals = shares.share_intervals(
        by_image, logits.asked, weights, participations, derive_seed(seed, "bootstrap")
    )
    for entry, part, (low, high) in zip(entries, parts, intervals.tolist(), strict=True):
        entry.share, entry.share_interval = part, (low, high)
    payouts = shares.split_budget(settings.budget, parts) if settings.budget else []
    for entry, payout in zip(entries, payouts, strict=False):
        entry.payout = str(payout)


def _fill_in_cross_check(
    entries: Sequence[_Entry],
    histories: Sequence[ClientHistory],
    logits: Logits,
    settings: ScoringSettings,
    seed: int,
    estimator: Estimator,
) -> None:
    if logits.test_labels is None:
        return
    own = (logits.clients[history.name].on_test_data for history in histories)
    parts = shares_on(
        [x for x in own if x is not None], logits.test_labels, histories, settings, seed, estimator
    )
    for entry, part in zip(entries, parts, strict=True):
        entry.share_on_test_data = part if any(parts) else None
