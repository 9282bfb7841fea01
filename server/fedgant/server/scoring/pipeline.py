"""Scoring from start to end: train GANT, generate the test set, and judge every client on it."""

from collections.abc import Iterator, Sequence

import torch

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.data.images import Images
from fedgant.common.inference import Classifier
from fedgant.common.tensors import Tensors, snapshot
from fedgant.common.wording import listed
from fedgant.server.scoring.dossiers import Dossier
from fedgant.server.scoring.gant import train_generator
from fedgant.server.scoring.generated_set import generate_test_set
from fedgant.server.scoring.judging import blank_score, judge
from fedgant.server.scoring.scores import ClientScore, Scores
from fedgant.server.scoring.tracking import Show, tracked

THIN_CLASS = 20
"""A class with fewer test images than this is named in the notes."""


def score(
    classifier: Classifier,
    joint_model: Tensors,
    dossiers: Sequence[Dossier],
    settings: ScoringSettings,
    seed: int,
    show: Show,
) -> Scores:
    batches = [dossier.evidence.sample_batch for dossier in dossiers if dossier.evidence]
    if not batches:
        note = "There are no scores, because no client completed its audition."
        return Scores([blank_score(dossier) for dossier in dossiers], (note,))
    shared = Images.join(batches)
    classifier.model.load_state_dict(joint_model)
    steps = tracked(range(settings.gant.steps), "GANT steps", show)
    generator = train_generator(classifier, shared, settings.gant, seed, steps)
    test = generate_test_set(generator, classifier, shared.y.unique(), settings.gant.keep, seed)
    clients = judge(classifier, test, dossiers, settings, seed, show)
    notes = _notes(test, dossiers, clients, classifier.images.classes)
    return Scores(clients, tuple(notes), snapshot(generator), test)


def _notes(
    test: Images,
    dossiers: Sequence[Dossier],
    clients: Sequence[ClientScore],
    classes: Sequence[str],
) -> Iterator[str]:
    if all(client.share is None for client in clients):
        yield (
            "There are no shares: no client both beat chance on the generated test set and had a "
            "round credited. The joint model or the auditions need more training."
        )
    held = torch.tensor([d.evidence.histogram for d in dossiers if d.evidence]).any(0).tolist()
    sizes = test.histogram(len(classes))
    thin = [
        f"{name} ({size})"
        for name, size, is_held in zip(classes, sizes, held, strict=True)
        if is_held and size < THIN_CLASS
    ]
    if thin:
        yield (
            f"The generated test set has few or no images of {listed(thin, most=10)}, so clients "
            "that hold those classes may be undervalued."
        )
