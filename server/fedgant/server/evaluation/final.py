"""The figures of a run's final model, and what a reader must know about them."""

from collections.abc import Iterator

from fedgant.common.documents.evaluation import Evaluation, Metrics, SiteEvaluation
from fedgant.common.evaluation.findings import notes_about, notes_on_noise, warnings_about
from fedgant.common.evaluation.intervals import difference
from fedgant.common.evaluation.sums import Sums
from fedgant.common.names import natural_order
from fedgant.common.privacy.noisy_counts import NoisyCounts
from fedgant.common.privacy.noisy_metrics import estimate_of
from fedgant.common.privacy.site_tests import SiteTest, metrics_of
from fedgant.common.text import listed, rounds_named
from fedgant.server.evaluation.pooling import pooled, read_sums
from fedgant.server.logic.events import StoredSums
from fedgant.server.logic.state import State
from fedgant.server.storage.blobs import Blobs

_LOPSIDED = 0.7
"""From this part of the images in one class, a high accuracy can hide a useless model."""
_LITTLE_BETTER = 0.25
"""A model that avoids no more than this part of a constant answer's mistakes."""


def final_evaluation(state: State, blobs: Blobs, on_test_data: Sums | None) -> Evaluation:
    plan, metric = state.charter.plan, state.settings.evaluation.metric
    stored = state.final_sums()
    auditions = {n: c.alone for n, c in state.clients.items() if c.alone and c.audition}
    joint, alone = read_sums(stored, blobs, plan), read_sums(auditions, blobs, plan)
    names = sorted((n for n, c in state.clients.items() if c.evaluates), key=natural_order)
    figures = Evaluation(
        metric=metric,
        round=state.kept_round,
        pooled=metrics_of(everyone) if (everyone := pooled(joint)) else None,
        sites={n: _site(joint.get(n), alone.get(n), stored.get(n), metric) for n in names},
        test=metrics_of(on_test_data) if on_test_data else None,
    )
    words = {"warnings": tuple(_warnings(state, figures)), "notes": tuple(_notes(state, figures))}
    return figures.model_copy(update=words)


def _site(
    joint: SiteTest | None, alone: SiteTest | None, stored: StoredSums | None, metric: str
) -> SiteEvaluation:
    together, apart = (metrics_of(sums, curves=False) if sums else None for sums in (joint, alone))
    after, before = (figures.value(metric) if figures else None for figures in (together, apart))
    if after is None or before is None or not stored:
        return SiteEvaluation(joint=together, alone=apart)
    interval = stored.gain_interval
    if isinstance(joint, NoisyCounts) and isinstance(alone, NoisyCounts):
        # Only the site can see how far the two models fail on the same images.
        first, second = estimate_of(joint, metric), estimate_of(alone, metric)
        interval = difference(first, second, correlation=0) if first and second else None
    return SiteEvaluation(joint=together, alone=apart, gain=after - before, gain_interval=interval)


def _warnings(state: State, figures: Evaluation) -> Iterator[str]:
    plan = state.charter.plan

    def about(metrics: Metrics) -> tuple[str, ...]:
        return warnings_about(
            metrics,
            plan.images.classes,
            is_multi_label=plan.images.is_multi_label,
            has_class_weights=bool(plan.training.class_weights),
        )

    if figures.pooled:
        yield from about(figures.pooled)
    if figures.test:
        where = "On data.test: " if figures.pooled else ""
        yield from (where + warning for warning in about(figures.test))
    if not (figures.pooled or figures.test or plan.training.class_weights):
        yield from _by_training_accuracy(state)


def _by_training_accuracy(state: State) -> Iterator[str]:
    """All that can be told of a model that nobody has tested, if the clients' counts are known."""
    last = state.rounds[-1]
    histograms = [state.clients[name].histogram for name in state.base_accuracies(last)]
    accuracy = state.client_accuracy(last)
    if last.number == 1 or accuracy is None or not all(histograms):
        return
    counts = [sum(column) for column in zip(*filter(None, histograms), strict=True)]
    if state.charter.plan.images.is_multi_label or not any(counts):
        return
    part = max(counts) / sum(counts)
    if accuracy <= part + (_LITTLE_BETTER * (1 - part) if part >= _LOPSIDED else 0):
        commonest = state.charter.plan.images.classes[counts.index(max(counts))]
        remedy = "training.class_weights: balanced" if part >= _LOPSIDED else "more rounds"
        yield (
            f"The model may be no better than always answering {commonest!r}, the commonest class. "
            f"That is right for {part:.1%} of the clients' images, and before its last round the "
            f"model was right for {accuracy:.1%}. Set evaluation.holdout to test it, and try "
            f"{remedy}."
        )


def _notes(state: State, figures: Evaluation) -> Iterator[str]:
    settings, classes = state.settings.evaluation, state.charter.plan.images.classes
    judged, is_noisy = figures.pooled or figures.test, bool(state.settings.privacy.epsilon)
    if not (judged or figures.sites):
        yield (
            "The model was not tested on images that it had not trained on, and its accuracy on "
            "the clients' own can hide a class that it never finds. To test it, set "
            "evaluation.holdout or run fedgant evaluate."
        )
    if settings.keep == "best" and not (values := state.judged_values()):
        yield (
            f"No round had a value of {settings.metric} to be judged by, so the model is the last "
            "round's, although evaluation.keep is best."
        )
    elif settings.keep == "best" and len(values) > 1:
        images = "held-out images" if state.held_out_values() else "test images"
        yield (
            f"The model is that of round {figures.round}, the best of {len(values)} on the "
            f"{images}. Those images chose it, so its figures on them are a little optimistic."
        )
    if absent := [name for name, site in figures.sites.items() if not site.joint]:
        yield f"The pooled figures lack {listed(absent)}, from whom the final model has no test."
    final = state.final_tests.sums if state.final_tests else {}
    if early := [name for name, site in figures.sites.items() if site.joint and name not in final]:
        yield (
            f"For {listed(early)}, the test of this model in round {figures.round} stands in for "
            f"the final test.{'' if is_noisy else ' It gives no interval for the gain.'}"
        )
    if figures.sites and (without := sorted(state.clients.keys() - figures.sites.keys())):
        yield f"The pooled figures lack {listed(without)}, who held no images out."
    if state.settings.training.local_layers:
        yield from _on_local_layers(state)
    if is_noisy and (lost := [r.number for r in state.rounds if r.tests and r.tests.value is None]):
        yield (
            f"The noise swamped the held-out figure of {rounds_named(lost)}, so it played no part "
            "in choosing a round. It would take more held-out images, or fewer rounds."
        )
    if is_noisy and state.held_out_values():
        yield (
            "The rounds' held-out figures are much noisier than the final model's, so the noise "
            "may have decided which round looked best."
        )
    if judged and judged.noise:
        is_multi_label = state.charter.plan.images.is_multi_label
        yield from notes_on_noise(judged, classes, settings.metric, is_multi_label)
    elif judged:
        yield from notes_about(judged, classes, settings.metric)


def _on_local_layers(state: State) -> Iterator[str]:
    rounds = state.rounds[: state.kept_round]
    trained = {name for round_ in rounds for name in round_.diffs}
    if stale := sorted(trained - rounds[-1].diffs.keys(), key=natural_order):
        yield (
            f"The local layers of {listed(stale)} were trained before round {state.kept_round}, "
            "and may suit its shared layers less well."
        )
    if never := sorted(state.clients.keys() - trained, key=natural_order):
        yield (
            f"No diff of {listed(never)} counted up to round {state.kept_round}, so the local "
            "layers there were only fitted to the finished shared ones."
        )
