"""What the auditions and retraining will cost, in the words of the log and of `check`."""

from collections.abc import Sequence, Set
from statistics import median_low

from rich.filesize import decimal

from fedgant.common.config.settings import Settings
from fedgant.common.evaluation.fold_reports import max_report_bytes
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.convergence import fewest_epochs
from fedgant.common.tensors.bundles import capacity
from fedgant.common.tensors.compression import compress
from fedgant.common.tensors.state_dicts import (
    Tensors,
    form_of,
    form_of_diff,
    parameter_names,
    stream,
    weights_of,
    without,
)
from fedgant.common.text import counted
from fedgant.server.aggregation.bundles import is_cheap
from fedgant.server.logic.retraining_cost import ModelSize, RetrainingCost, retraining_cost

_REPORT_SHRINKS = 10
"""A report is compressed, to about this many times less than the longest one."""
_NOISY_REPORT = 30
"""A private run's has about this many bytes for each model."""


def describe_auditions(settings: Settings) -> str:
    most = "up to " if settings.audition.epochs == "auto" and not settings.privacy.epsilon else ""
    epochs = counted(settings.max_audition_epochs, "epoch")
    return f"Each client first trains alone for {most}{epochs}, as its audition"


def warning_of_few_steps(settings: Settings, auditioned: Sequence[int]) -> str | None:
    """`auditioned` has the images of each audition that is known of."""
    votes = settings.scoring.has_auditions and not settings.scoring.retrains
    # Under noise, more steps are not better ones.
    if settings.privacy.epsilon or not (votes and auditioned and settings.federation.clients > 1):
        return None
    images, epochs = median_low(auditioned), settings.max_audition_epochs
    if epochs >= (fewest := fewest_epochs(images, settings.training.batch_size)):
        return None
    return (
        f"Warning: an audition of {counted(epochs, 'epoch')} on {counted(images, 'image')} has too "
        f"few steps for shares to pay by. For those, set audition.epochs to at least {fewest}."
    )


def model_size(settings: Settings, classifier: Classifier, frozen: Set[str]) -> ModelSize:
    model, images, levels = classifier.model, classifier.images, settings.compression
    trained, parameters = without(weights_of(model), frozen), parameter_names(model)
    report = max_report_bytes(
        most := capacity(trained),
        len(images.classes),
        images.is_multi_label,
        settings.evaluation.scored_metric,
    )
    return ModelSize(
        stored=_file_bytes(trained),
        pulled=_file_bytes(compress(trained, parameters, levels.model)),
        diff=_file_bytes(compress(form_of_diff(trained), parameters, levels.diffs)),
        report=_NOISY_REPORT if settings.privacy.epsilon else report // most // _REPORT_SHRINKS,
        in_a_bundle=most,
        is_cheap=is_cheap(settings, model, frozen),
    )


def announcement(settings: Settings, classifier: Classifier, frozen: Set[str]) -> str:
    """For the start of a run, where no client's pace is known."""
    size = model_size(settings, classifier, frozen)
    cost = retraining_cost(settings, size)
    digits = 1 if settings.privacy.epsilon else 0
    multiple = f"{cost.rounds / settings.federation.rounds:,.{digits}f} times as long as the rounds"
    time = f"That takes about {multiple}."
    if size.is_cheap and not settings.privacy.epsilon:
        time = f"That takes up to {multiple}, and far less if the head is one linear layer."
    return f"{describe_models(settings, cost)} {time} {describe_bytes(cost)}"


def describe_models(settings: Settings, cost: RetrainingCost) -> str:
    folds, clients = settings.scoring.folds, counted(settings.federation.clients, "client")
    each = f", {cost.models // folds:,} for each of {folds} folds" if folds > 1 else ""
    if settings.training.local_layers:
        each += " (each client also fits its local layers to each, which no time here includes)"
    if settings.privacy.epsilon:
        return (
            f"With {clients}, scoring by retraining has each train {counted(folds, 'model')} "
            f"alone. From those the coordinator makes {cost.models:,} for them to test{each}."
        )
    return f"With {clients}, scoring by retraining trains {counted(cost.models, 'model')}{each}."


def describe_bytes(cost: RetrainingCost) -> str:
    return (
        f"For it, a client sends about {decimal(cost.bytes_up)} and gets "
        f"{decimal(cost.bytes_down)}, and the coordinator needs {decimal(cost.bytes_on_disk)} of "
        "disk."
    )


def _file_bytes(tensors: Tensors) -> int:
    header = next(stream(tensors))
    return len(header) + sum(tensor.nbytes for tensor in form_of(tensors).values())
