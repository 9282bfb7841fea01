"""The result of scoring."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.documents.report import ClientResult
from fedgant.common.seeds import derive_seed
from fedgant.server.scoring import cont, shares, votes, warnings
from fedgant.server.scoring.measurements import ClientLogits, Findings, Logits
from fedgant.server.scoring.participation import ClientHistory
from fedgant.server.scoring.shapley import is_right, shapley_by_image


class ClientScore(ClientResult, frozen=False):
    """A client's entry in the report, while it is being filled in."""

    samples: int = 0
    """Left for the report to add."""


@dataclass(frozen=True)
class Scores:
    clients: list[ClientScore]
    notes: tuple[str, ...]


def judge(
    histories: Sequence[ClientHistory],
    marks: Logits | None,
    findings: Findings | None,
    settings: ScoringSettings,
    classes: Sequence[str],
    seed: int,
) -> Scores:
    everyone = {history.name: _blank_score(history) for history in histories}
    if not (marks and findings):
        return Scores(list(everyone.values()), (warnings.NO_AUDITIONS,))
    scored = [history for history in histories if history.histogram]
    clients = [everyone[history.name] for history in scored]
    for client, history in zip(clients, scored, strict=True):
        _fill_in_gant(client, history, marks.answers[client.name], marks.labels, settings)
    _fill_in_shares(clients, scored, marks, settings, seed)
    if marks.test_labels is not None:
        logits = [marks.answers[history.name].on_test_data for history in scored]
        real = shares_on(
            [x for x in logits if x is not None], marks.test_labels, scored, settings, seed
        )
        for client, part in zip(clients, real, strict=True):
            client.share_on_test_data = part if any(real) else None
    for client in clients:
        client.flags += tuple(warnings.flags(client, findings))
    return Scores(list(everyone.values()), tuple(warnings.notes(clients, marks, findings, classes)))


def shares_on(
    logits: Sequence[Tensor],
    labels: Tensor,
    histories: Sequence[ClientHistory],
    settings: ScoringSettings,
    seed: int,
) -> list[float]:
    """The shares on images whose labels are trusted."""
    by_image, _ = _play(logits, labels, histories, settings, seed)
    return shares.shares(
        by_image @ votes.image_weights(labels), _participations(histories)
    ).tolist()


def _play(
    logits: Sequence[Tensor],
    labels: Tensor,
    histories: Sequence[ClientHistory],
    settings: ScoringSettings,
    seed: int,
) -> tuple[Tensor, Tensor]:
    """Clients x images, twice: the Shapley values, and whether each is right alone."""
    counts = [history.weight if settings.weigh_by_count else 1 for history in histories]
    margins = torch.empty(len(logits), logits[0].shape[1], len(labels), dtype=torch.int32)
    for place, (own, count) in enumerate(zip(logits, counts, strict=True)):
        margins[place] = votes.margins(own, labels, count / max(counts))
    by_image = shapley_by_image(margins, 1 / len(labels.unique()), derive_seed(seed, "shapley"))
    return by_image, torch.stack([is_right(own) for own in margins])


def _participations(histories: Sequence[ClientHistory]) -> Tensor:
    return torch.tensor(
        [history.credit.participation for history in histories], dtype=torch.float64
    )


def _blank_score(history: ClientHistory) -> ClientScore:
    return ClientScore(
        name=history.name,
        rounds_picked=history.credit.picked,
        rounds_credited=history.credit.credited,
        rounds_faked=history.credit.faked,
        flags=history.flags,
    )


def _fill_in_gant(
    client: ClientScore,
    history: ClientHistory,
    answers: ClientLogits,
    labels: Tensor,
    settings: ScoringSettings,
) -> None:
    histogram = history.histogram or ()
    client.class_coverage = cont.class_coverage(histogram)
    client.class_fractions = cont.class_fractions(histogram)
    client.class_accuracy_audition = cont.class_accuracy(answers.audition, labels)
    client.gant_audition = cont.cont(histogram, client.class_accuracy_audition)
    if answers.last_round is not None:
        client.class_accuracy_last_round = cont.class_accuracy(answers.last_round, labels)
        client.gant_last_round = cont.cont(histogram, client.class_accuracy_last_round)
    uses_audition = settings.local_model == "audition"
    client.gant = client.gant_audition if uses_audition else client.gant_last_round


def _fill_in_shares(
    clients: Sequence[ClientScore],
    histories: Sequence[ClientHistory],
    marks: Logits,
    settings: ScoringSettings,
    seed: int,
) -> None:
    logits = [marks.answers[history.name].audition for history in histories]
    by_image, alone = _play(logits, marks.asked, histories, settings, seed)
    weights = votes.image_weights(marks.asked, marks.labels)
    shapley, participations = by_image @ weights, _participations(histories)
    for client, value, accuracy in zip(clients, shapley, alone @ weights, strict=True):
        client.shapley, client.audition_accuracy = float(value), float(accuracy)
    parts = shares.shares(shapley, participations).tolist()
    if not any(parts):
        return
    intervals = shares.share_intervals(
        by_image, marks.asked, weights, participations, derive_seed(seed, "bootstrap")
    )
    for client, part, (low, high) in zip(clients, parts, intervals.tolist(), strict=True):
        client.share, client.share_interval = part, (low, high)
    payouts = shares.split_budget(settings.budget, parts) if settings.budget else []
    for client, payout in zip(clients, payouts, strict=False):
        client.payout = str(payout)
