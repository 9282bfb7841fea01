"""What a reader must be told about a model's figures, in words that a clinician can act on."""

from collections.abc import Iterator, Sequence

from fedgant.common.documents.evaluation import Metrics
from fedgant.common.evaluation.intervals import Z
from fedgant.common.text import counted, listed

AREA_TOLERANCE = 0.002
_SLIGHT = 0.1
"""A lead over a constant answer is slight below this part of what it gets right, or wrong."""
_SELDOM = 0.1
"""A class is almost never found below this recall."""
_FEW = 10
"""Of images or groups."""


def warnings_about(
    metrics: Metrics, classes: Sequence[str], *, is_multi_label: bool, has_class_weights: bool
) -> tuple[str, ...]:
    """What is wrong with the model, each with what to try. They hold whatever the run's metric."""
    if metrics.not_a_number:
        return (
            f"The model gave no number (NaN) for {metrics.not_a_number:,} of "
            f"{counted(metrics.images, 'image')}, so its figures mean little. Its training has "
            "probably diverged. Try a lower training.lr.",
        )
    found = [_no_better(metrics, classes, is_multi_label), _not_found(metrics, classes)]
    if not (warnings := [warning for warning in found if warning]):
        return ()
    first = f"{warnings[0]} {_advice(metrics, is_multi_label, has_class_weights)}"
    return first, *(f"{warning} The same steps may help." for warning in warnings[1:])


def _constant_accuracy(metrics: Metrics, is_multi_label: bool) -> float:
    """The accuracy of always giving the commonest answer."""
    counts, images = metrics.class_images, metrics.images
    if is_multi_label:
        return sum(max(count, images - count) for count in counts) / images / len(counts)
    return max(counts) / images


def _no_better(metrics: Metrics, classes: Sequence[str], is_multi_label: bool) -> str | None:
    """Both accuracies must fail: a model that finds a rare class may rightly lose on the plain."""
    accuracy, balanced = metrics.accuracy, metrics.balanced_accuracy
    if accuracy is None or balanced is None:
        return None
    constant = _constant_accuracy(metrics, is_multi_label)
    chance = 1 / (2 if is_multi_label else sum(map(bool, metrics.class_images)))
    if metrics.noise:
        # Only what holds at the intervals' upper ends, or the noise alone could raise a warning.
        ends = (metrics.intervals[name][1] for name in ("accuracy", "balanced_accuracy"))
        if not all(map(_is_slight, ends, (constant, chance))):
            return None
    if not (_is_slight(accuracy, constant) or _is_in_doubt(metrics, "accuracy", constant)):
        return None
    if is_multi_label:
        answer = "giving each class's commonest answer"
    else:
        commonest = classes[metrics.class_images.index(max(metrics.class_images))]
        answer = f"answering the commonest class, {commonest!r}"
    figures = (
        f"Its accuracy is {accuracy:.1%} against {constant:.1%} for that answer, and its balanced "
        f"accuracy is {balanced:.1%} against {chance:.1%}."
    )
    if _is_slight(accuracy, constant) and _is_slight(balanced, chance):
        return f"The model is, in practice, no better than always {answer}. {figures}"
    if _is_in_doubt(metrics, "balanced-accuracy", chance):
        return (
            f"The model may be no better than always {answer}. {figures} On so few images, that "
            "lead could be luck."
        )
    return None


def _is_slight(value: float, constant: float) -> bool:
    return value <= constant + _SLIGHT * min(constant, 1 - constant)


def _is_in_doubt(metrics: Metrics, metric: str, constant: float) -> bool:
    interval = metrics.interval(metric)
    return interval is not None and interval[0] <= constant


def _not_found(metrics: Metrics, classes: Sequence[str]) -> str | None:
    most = [ends and ends[1] for ends in metrics.recall_intervals] if metrics.noise else None
    rows = zip(classes, metrics.recall, metrics.class_images, most or metrics.recall, strict=True)
    missed = sorted(
        (recall, -images, name)
        for name, recall, images, at_most in rows
        if recall is not None and (at_most or 0) < _SELDOM
    )
    if not missed:
        return None
    how_often = "almost never" if missed[-1][0] or metrics.noise else "never"
    about = "about " * bool(metrics.noise)
    cases = (
        f"{name!r} ({about}{round(recall * -images):,} of {counted(-images, 'image')} found)"
        for recall, images, name in missed
    )
    return f"The model {how_often} finds {listed(cases)}."


def _advice(metrics: Metrics, is_multi_label: bool, has_class_weights: bool) -> str:
    weights = _weights_to_try(metrics, is_multi_label, has_class_weights)
    advice = (
        f"{f'Try {weights}. Or try' if weights else 'Try'} more rounds, another training.lr or a "
        "pretrained model, and check the labels."
    )
    ranks_well = (interval := metrics.interval("auroc")) and interval[0] > 0.5
    if ranks_well and (is_multi_label or len(metrics.recall) == 2):
        flag = "--threshold" if is_multi_label else "--sensitivity"
        advice += (
            f" It does rank the images better than chance (AUROC {metrics.auroc:.2f}), so another "
            f"threshold may help without more training: see `fedgant predict {flag}`."
        )
    return advice


def _weights_to_try(metrics: Metrics, is_multi_label: bool, has_class_weights: bool) -> str | None:
    tested = zip(metrics.class_images, metrics.recall, strict=True)
    by_size = sorted((images, recall) for images, recall in tested if recall is not None)
    if not by_size:
        return None
    (fewest, rare_recall), (most, common_recall) = by_size[0], by_size[-1]
    if is_multi_label:
        if fewest > metrics.images / 3:
            return None
    elif len(by_size) > 1 and most < 2 * fewest:
        return None
    elif rare_recall > common_recall:
        smaller = "a smaller weight for the rare class in training.class_weights"
        return smaller if has_class_weights else None
    if has_class_weights:
        return "a larger weight for the rare class in training.class_weights"
    return (
        "training.class_weights: balanced, which makes a rare class count as much as a common one"
    )


def notes_about(metrics: Metrics, classes: Sequence[str], metric: str) -> tuple[str, ...]:
    """What limits the figures, and what would mislead a reader of them."""
    if not metrics.images:
        return ()
    notes = [
        _absent(metrics, classes),
        _few(metrics, classes),
        _undefined(metrics, metric),
        _flattering(metrics, classes, metric),
        _too_close(metrics),
    ]
    return tuple(note for note in notes if note)


def notes_on_noise(
    metrics: Metrics, classes: Sequence[str], metric: str, is_multi_label: bool
) -> Iterator[str]:
    """In place of `notes_about`, for the pooled figures of a private run."""
    yield (
        "The held-out figures are noisy, since each site added noise to its counts for privacy. "
        f"A pooled count of answers may be off by {Z * (metrics.noise or 0):,.0f} or so, and the "
        "intervals allow for that. A figure that the noise swamps is left out."
    )
    pairs = zip(classes, metrics.recall, strict=True)
    if swamped := [repr(name) for name, recall in pairs if recall is None]:
        yield (
            f"The noise swamps the few held-out images of {listed(swamped)}, if there are any. So "
            f"nothing here says whether the model finds {'it' if len(swamped) == 1 else 'them'}."
        )
    if metrics.value(metric) is None:
        yield f"The noise swamps the pooled {metric}. It would take more held-out images."
    elif flattering := _flattering(metrics, classes, metric):
        yield flattering
    chance = 1 / (2 if is_multi_label else len(classes))
    if _is_in_doubt(metrics, "balanced-accuracy", chance):
        yield "These figures do not show that the model is better than guessing."


def _absent(metrics: Metrics, classes: Sequence[str]) -> str | None:
    counts = zip(classes, metrics.class_images, strict=True)
    if not (names := [repr(name) for name, images in counts if not images]):
        return None
    return (
        f"No image of {listed(names)} was tested, so nothing here says whether the model finds "
        f"{'it' if len(names) == 1 else 'them'}. A mean over classes leaves such a class out."
    )


def _few(metrics: Metrics, classes: Sequence[str]) -> str | None:
    cases = [
        f"{name!r} ({counted(images, 'image')}"
        + (f" of {counted(groups, 'patient or group', 'patients or groups')}" * (groups < images))
        + ")"
        for name, images, groups in zip(
            classes, metrics.class_images, metrics.class_groups, strict=True
        )
        if 0 < groups < _FEW
    ]
    if not cases:
        return None
    return (
        f"The figures for {listed(cases)} rest on few cases, and another sample could give very "
        "different ones. Go by the intervals, and test on more images if you can."
    )


def _undefined(metrics: Metrics, metric: str) -> str | None:
    if metrics.auroc is None and metrics.balanced_accuracy is not None:
        return (
            "AUROC, AUPRC and their curves are missing, since a site sent no counts by score or "
            "there are too many images or classes."
        )
    if metrics.value(metric) is None:
        return f"The tested images lack a class that {metric} needs, so it has no value."
    return None


def _flattering(metrics: Metrics, classes: Sequence[str], metric: str) -> str | None:
    images = max(metrics.class_images)
    is_lopsided = 0.8 <= images / metrics.images < 1
    is_single_label = sum(metrics.class_images) == metrics.images
    if not (metric == "accuracy" and is_lopsided and is_single_label):
        return None
    return (
        f"Accuracy says little here, since {images / metrics.images:.1%} of the images are "
        f"{classes[metrics.class_images.index(images)]!r}. Go by the balanced accuracy and by each "
        "class's recall."
    )


def _too_close(metrics: Metrics) -> str | None:
    if (metrics.area_error or 0) <= AREA_TOLERANCE:
        return None
    return (
        "Some images have the same score, or scores too close to tell apart, and count as tied. "
        f"Their exact order could move AUROC or AUPRC by up to {metrics.area_error:.3f}."
    )
