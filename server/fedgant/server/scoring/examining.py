"""The part of scoring that runs models: train GANT, generate the test set, and test each client."""

from collections.abc import Sequence

from torch import Tensor

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.data.images import Images
from fedgant.common.inference import Classifier
from fedgant.common.tensors import Tensors, snapshot
from fedgant.server.scoring.cross_reading import cross_read
from fedgant.server.scoring.examination import Answers, Examination, Findings, Marks
from fedgant.server.scoring.gant_training import train_generator
from fedgant.server.scoring.generated_set import generate_test_set
from fedgant.server.scoring.reading import read_evidence
from fedgant.server.scoring.submissions import Submission
from fedgant.server.scoring.tracking import Show, tracked
from fedgant.server.scoring.votes import image_weights


def examine(
    classifier: Classifier,
    initial_model: Tensors,
    joint_model: Tensors,
    submissions: Sequence[Submission],
    settings: ScoringSettings,
    seed: int,
    real_test: Images | None,
    show: Show,
) -> Examination:
    batches = cross_read(classifier, submissions, show)
    classifier.model.load_state_dict(joint_model)
    reading = read_evidence(classifier, submissions, batches, settings)
    steps = tracked(range(settings.gant.steps), "GANT steps", show)
    generator = train_generator(classifier, reading, settings.gant, seed, steps)
    test = generate_test_set(generator, classifier, settings.gant.keep, seed)
    answers = {}
    for submission in tracked(submissions, "Clients scored", show):
        load, audition = submission.last_round_model, submission.audition_model()
        answers[submission.name] = Answers(
            audition=logits_of(classifier, audition, test.x),
            last_round=logits_of(classifier, load(), test.x) if load else None,
            on_test_data=logits_of(classifier, audition, real_test.x) if real_test else None,
        )
    findings = Findings(
        joint_accuracy=float(reading.is_recognised.double() @ image_weights(reading.labels)),
        head_start=head_start(logits_of(classifier, initial_model, test.x), test.asked),
        near_copies=int(test.is_near_copy.sum()) if settings.evidence == "samples" else None,
        batches=batches,
    )
    marks = Marks(test.asked, test.joint, answers, real_test.y if real_test else None)
    return Examination(marks, findings, snapshot(generator), test.x)


def head_start(logits: Tensor, labels: Tensor) -> float:
    """Not the accuracy: with few classes, random weights can be right by luck, but never sure."""
    of_label = logits.double().softmax(1).gather(1, labels[:, None])[:, 0]
    return float(of_label @ image_weights(labels))


def logits_of(classifier: Classifier, model: Tensors, x: Tensor) -> Tensor:
    classifier.model.load_state_dict(model)
    # Finite weights can still overflow. Such an answer counts as no opinion.
    return classifier.predict(x).nan_to_num(0, 0, 0)
