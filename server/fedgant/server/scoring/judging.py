"""Every client's `gant` and `share`, on a given test set."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.data.images import Images
from fedgant.common.inference import Classifier
from fedgant.common.seeds import derive_seed
from fedgant.server.scoring import cont, shares
from fedgant.server.scoring.calibration import calibrated
from fedgant.server.scoring.dossiers import Dossier, Evidence, LoadModel
from fedgant.server.scoring.scores import ClientScore
from fedgant.server.scoring.shapley import balanced_mean, shapley_by_image
from fedgant.server.scoring.tracking import Show, tracked


def judge(
    classifier: Classifier,
    test: Images,
    dossiers: Sequence[Dossier],
    settings: ScoringSettings,
    seed: int,
    show: Show,
) -> list[ClientScore]:
    def logits_of(load: LoadModel) -> Tensor:
        classifier.model.load_state_dict(load())
        # Finite weights can still overflow. Such an answer counts as no opinion.
        return classifier.predict(test.x).nan_to_num(0, 0, 0)

    everyone = [blank_score(dossier) for dossier in dossiers]
    scored = [(s, d, d.evidence) for s, d in zip(everyone, dossiers, strict=True) if d.evidence]
    probabilities = []
    for client, _, evidence in tracked(scored, "Clients scored", show):
        audition = logits_of(evidence.audition_model)
        last_round = logits_of(evidence.last_round_model) if evidence.last_round_model else None
        _fill_in_gant(client, evidence, audition, last_round, test.y, settings)
        probabilities.append(calibrated(audition, test.y))
    by_image = shapley_by_image(torch.stack(probabilities), test.y, derive_seed(seed, "shapley"))
    parts = [shares.participation(d.rounds_credited, d.rounds_picked) for _, d, _ in scored]
    _fill_in_shares([client for client, _, _ in scored], by_image, test.y, parts, settings, seed)
    return everyone


def blank_score(dossier: Dossier) -> ClientScore:
    return ClientScore(
        name=dossier.name,
        rounds_picked=dossier.rounds_picked,
        rounds_credited=dossier.rounds_credited,
        flags=dossier.flags,
    )


def _fill_in_gant(
    client: ClientScore,
    evidence: Evidence,
    audition: Tensor,
    last_round: Tensor | None,
    labels: Tensor,
    settings: ScoringSettings,
) -> None:
    client.class_coverage = cont.class_coverage(evidence.histogram)
    client.class_fractions = cont.class_fractions(evidence.histogram)
    client.class_accuracy_audition = cont.class_accuracy(audition, labels)
    client.gant_audition = cont.cont(evidence.histogram, client.class_accuracy_audition)
    if last_round is not None:
        client.class_accuracy_last_round = cont.class_accuracy(last_round, labels)
        client.gant_last_round = cont.cont(evidence.histogram, client.class_accuracy_last_round)
    uses_audition = settings.local_model == "audition"
    client.gant = client.gant_audition if uses_audition else client.gant_last_round


def _fill_in_shares(
    clients: Sequence[ClientScore],
    by_image: Tensor,
    labels: Tensor,
    participations: Sequence[float],
    settings: ScoringSettings,
    seed: int,
) -> None:
    shapley = balanced_mean(by_image, labels)
    for client, value in zip(clients, shapley.tolist(), strict=True):
        client.shapley = value
    weights = torch.tensor(participations, dtype=torch.float64)
    parts = shares.shares(shapley, weights).tolist()
    if not any(parts):
        return
    intervals = shares.share_intervals(by_image, labels, weights, derive_seed(seed, "bootstrap"))
    for client, part, (low, high) in zip(clients, parts, intervals.tolist(), strict=True):
        client.share, client.share_interval = part, (low, high)
    if settings.budget:
        for client, payout in zip(
            clients, shares.split_budget(settings.budget, parts), strict=True
        ):
            client.payout = str(payout)
