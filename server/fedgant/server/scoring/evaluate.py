"""The files that each auditioned client sent."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from safetensors.torch import load_file
from torch import Tensor

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.data.images import Images
from fedgant.common.documents.status import Progress
from fedgant.common.models.classifier import Classifier
from fedgant.common.names import natural_order
from fedgant.common.privacy.summary import Summary
from fedgant.common.tensors import state_dicts
from fedgant.common.tensors.compression import load_diff
from fedgant.common.tensors.state_dicts import Tensors, snapshot
from fedgant.server.logic.events import Diff
from fedgant.server.logic.state import State
from fedgant.server.scoring.gant.test_set import generate_test_set
from fedgant.server.scoring.gant.train import gant_input, train_generator
from fedgant.server.scoring.measurements import ClientLogits, Examination, Findings, Logits
from fedgant.server.scoring.sample_batches import check_sample_batches
from fedgant.server.scoring.votes import image_weights
from fedgant.server.storage.blobs import Blobs

Show = Callable[[Progress], None]
Item = TypeVar("Item")
LoadModel = Callable[[], state_dicts.Tensors]
"""Models are loaded when they are needed, so that only one is in memory."""


@dataclass(frozen=True)
class ClientFiles:
    name: str
    evidence: Images | Summary
    audition_model: LoadModel
    last_round_model: LoadModel | None


def client_files(state: State, blobs: Blobs) -> list[ClientFiles]:
    def local_model(base: str, diff: Diff) -> state_dicts.Tensors:
        return state_dicts.add(load_file(blobs.path(base)), load_diff(blobs.path(diff.file)))

    kind = Summary if state.settings.scoring.evidence == "private" else Images
    last_reports = state.last_reports()
    submissions = []
    for name in sorted(state.clients, key=natural_order):
        client, last = state.clients[name], last_reports.get(name)
        if client.audition and client.evidence and client.has_auditioned:
            submissions.append(
                ClientFiles(
                    name,
                    kind(**load_file(blobs.path(client.evidence))),
                    partial(local_model, state.charter.initial_model, client.audition),
                    partial(local_model, last.base_model, last.diffs[name]) if last else None,
                )
            )
    return submissions


def examine(
    classifier: Classifier,
    initial_model: Tensors,
    joint_model: Tensors,
    submissions: Sequence[ClientFiles],
    settings: ScoringSettings,
    seed: int,
    real_test: Images | None,
    show: Show,
) -> Examination:
    batches = check_sample_batches(classifier, submissions, show)
    classifier.model.load_state_dict(joint_model)
    gant_evidence = gant_input(classifier, submissions, batches, settings)
    steps = tracked(range(settings.gant.steps), "GANT steps", show)
    generator = train_generator(classifier, gant_evidence, settings.gant, seed, steps)
    test = generate_test_set(generator, classifier, settings.gant.keep, seed)
    answers = {}
    for submission in tracked(submissions, "Clients scored", show):
        load, audition = submission.last_round_model, submission.audition_model()
        answers[submission.name] = ClientLogits(
            audition=logits_of(classifier, audition, test.x),
            last_round=logits_of(classifier, load(), test.x) if load else None,
            on_test_data=logits_of(classifier, audition, real_test.x) if real_test else None,
        )
    findings = Findings(
        joint_accuracy=float(
            gant_evidence.is_recognised.double() @ image_weights(gant_evidence.labels)
        ),
        head_start=head_start(logits_of(classifier, initial_model, test.x), test.asked),
        near_copies=int(test.is_near_copy.sum()) if settings.evidence == "samples" else None,
        batches=batches,
    )
    marks = Logits(test.asked, test.joint, answers, real_test.y if real_test else None)
    return Examination(marks, findings, snapshot(generator), test.x)


def head_start(logits: Tensor, labels: Tensor) -> float:
    """Not the accuracy: with few classes, random weights can be right by luck, but never sure."""
    of_label = logits.double().softmax(1).gather(1, labels[:, None])[:, 0]
    return float(of_label @ image_weights(labels))


def logits_of(classifier: Classifier, model: Tensors, x: Tensor) -> Tensor:
    classifier.model.load_state_dict(model)
    # Finite weights can still overflow. Such an answer counts as no opinion.
    return classifier.predict(x).nan_to_num(0, 0, 0)


def tracked(items: Sequence[Item], label: str, show: Show) -> Iterator[Item]:
    """Shows the progress about a hundred times as the items are used up."""
    total, start = len(items), time.monotonic()
    show(Progress(label=label, total=total))
    for done, item in enumerate(items, start=1):
        yield item
        if done % max(1, total // 100) == 0 or done == total:
            left = (time.monotonic() - start) / done * (total - done)
            show(Progress(label=label, done=done, total=total, seconds_left=left))
