"""What to change in a config so that a rare class is learnt, and the report shows how well."""

from collections.abc import Iterator

import numpy as np

from fedgant.cli.check.counts import Split, rare_class
from fedgant.common.config.settings import ScoringSettings, Settings
from fedgant.common.plan import ImageSpec
from fedgant.common.text import counted, listed
from fedgant.server.scoring.warnings import FEW_GROUPS

_FEW_CASES = 10


def advice_on(
    split: Split, sites: int, spec: ImageSpec, settings: Settings, has_test: bool
) -> Iterator[str]:
    """`split` is of the `sites` that were tried, together."""
    if (rare := rare_class(split.images, spec)) is not None:
        yield from _on_imbalance(split, rare, spec, settings)
        if sites >= settings.federation.clients:
            yield from _on_scoring(split, rare, spec.classes[rare], settings.scoring)
    if split.held_out.images[-1]:
        yield from _on_few_cases(split, spec, sites < settings.federation.clients)
    elif not has_test:
        why = "local layers rule out" if settings.training.local_layers else "there is no"
        yield (
            f"No image is held out, and {why} data.test, so nothing will show how good the "
            "model is. Set evaluation.holdout to 0.2, or give --validation."
        )


def _on_imbalance(split: Split, rare: int, spec: ImageSpec, settings: Settings) -> Iterator[str]:
    counts, total = split.images[:-1], split.images[-1]
    if not settings.training.class_weights:
        yield (
            f"A model may learn never to answer {spec.classes[rare]}. Set training.class_weights "
            "to balanced."
        )
    if settings.evaluation.metric == "accuracy":
        answer, right = f"always answers {spec.classes[counts.argmax()]}", counts.max() / total
        if spec.is_multi_label:
            answer, right = "finds nothing", 1 - counts.mean() / total
        areas = "" if settings.privacy.epsilon else ", auroc or auprc"
        yield (
            f"Accuracy hides a rare class: a model that {answer} gets {right:.1%} of these labels "
            f"right. Set evaluation.metric to balanced-accuracy{areas}."
        )


def _on_scoring(split: Split, rare: int, name: str, scoring: ScoringSettings) -> Iterator[str]:
    shared, held = int(split.shared.groups[rare]), int(split.held_out.groups[rare])
    every = held + int(split.training.groups[rare])
    if scoring.retrains:
        if (tested := every if scoring.folds > 1 else held) < FEW_GROUPS:
            other = "" if tested == every else f", or set scoring.folds to 3 to test on all {every}"
            yield (
                f"Retraining tests on {counted(tested, 'case')} of {name}, so the shares will have "
                f"wide ranges. Add cases{other}."
            )
    elif split.shared.images[-1] and shared < FEW_GROUPS:
        yield (
            f"The sample batches show {counted(shared, 'case')} of {name}, which is too few for "
            "shares to pay by. Set scoring.method to retraining, which tests on every case at the "
            f"sites: {every:,} here. If the model is all that you need, set scoring.evidence to "
            "none instead."
        )


def _on_few_cases(split: Split, spec: ImageSpec, has_others: bool) -> Iterator[str]:
    held = split.held_out
    few = np.flatnonzero((split.images[:-1] > 0) & (held.groups[:-1] < _FEW_CASES)).tolist()

    def cases(label: int) -> str:
        images, groups = int(held.images[label]), int(held.groups[label])
        among = f" in {counted(groups, 'group')}" if groups < images else ""
        return f"{spec.classes[label]} ({counted(images, 'image')}{among})"

    if few:
        others = " The other sites' cases add to the pooled figures." if has_others else ""
        yield (
            f"Few cases are held out of {listed(map(cases, sorted(few, key=held.groups.item)))}, "
            f"so the figures will be unsure.{others} Hold out more, or add cases."
        )
