"""Which warnings a result carries: flags on a client, and notes on the whole.

Each is a code with its parameters. report/sentences.py has the words for them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.documents.report import ClientResult, Notice
from fedgant.common.names import natural_order
from fedgant.server.logic.early_stopping import watches_the_metric
from fedgant.server.logic.outliers import oversized
from fedgant.server.logic.state import State
from fedgant.server.scoring.amendments import notes_on_amendments
from fedgant.server.scoring.measurements import Findings, Logits, SharedCounts
from fedgant.server.scoring.participation import ClientHistory
from fedgant.server.scoring.valuation import Valuation

_THIN_CLASS = 10
FEW_GROUPS = 10
_RARE = 0.25
"""A class is rare below this part of an equal share of the images. Scoring weighs all classes
alike, so it takes this part of the classes to be rare for that to decide the shares."""
# Each of these is a part of the way from guessing to always being right.
_WEAK_JOINT_MODEL = 0.4
_WEAK_AUDITIONS = 0.2
_WEAK_READING = 0.3
_TOO_EASY = 0.98
_HEAD_START = 0.15

_SUSPECT_CREDIBILITY = 0.1
_EVENED = 0.25
_ROUGH = 0.5
"""A mean half-width of the intervals, as a part of an equal share."""


def notes_on_rounds(state: State) -> Iterator[Notice]:
    federation, last = state.settings.federation, state.total_rounds
    yield from notes_on_amendments(state)
    if state.settings.training.local_layers:
        yield Notice.of("local-layers")
        if state.settings.scoring.enabled:
            yield Notice.of("shares-of-shared-layers")
    if federation.patience and state.stopped_by == "patience":
        when = {"last": last, "planned": federation.rounds, "patience": federation.patience}
        if watches_the_metric(state):
            yield Notice.of("stopped-by-metric", metric=state.settings.evaluation.metric, **when)
        else:
            yield Notice.of("stopped-early", **when)
    elif last < federation.rounds:
        yield Notice.of("stopped-by-operator", last=last, planned=federation.rounds)
    large = Counter(name for round_ in state.rounds for name in oversized(state, round_))
    for name in sorted(large, key=natural_order):
        yield Notice.of(
            "large-diffs-kept", client=name, rounds=large[name], ratio=federation.max_norm_ratio
        )


def flags_on_samples(name: str, findings: Findings) -> Iterator[Notice]:
    batch = findings.batches.get(name)
    if batch and batch.credibility < _SUSPECT_CREDIBILITY:
        yield Notice.of("samples-unlike-data", weight=batch.credibility)


def not_on_auditions(flags: Sequence[Notice]) -> tuple[Notice, ...]:
    """The flags that still bear on a share that no audition goes into."""
    return tuple(flag for flag in flags if not flag.code.startswith("audition-"))


def are_auditions_short(histories: Sequence[ClientHistory]) -> bool:
    """Whether half of these are undertrained, or any is while another client trained on."""
    short = sum(history.is_undertrained for history in histories)
    is_uneven = any(flag.code == "audition-too-long" for h in histories for flag in h.flags)
    return short > 0 and (is_uneven or 2 * short >= len(histories))


def notes_on_gains(state: State, histories: Sequence[ClientHistory]) -> Iterator[Notice]:
    """A site's gain is measured against its audition, whichever method finds the shares."""
    tested = [history for history in histories if state.clients[history.name].evaluates]
    if are_auditions_short(tested):
        yield Notice.of("gains-too-high")


def notes_on_votes(
    valuation: Valuation,
    moved: float,
    histories: Sequence[ClientHistory],
    logits: Logits,
    findings: Findings,
    settings: ScoringSettings,
    classes: Sequence[str],
) -> Iterator[Notice]:
    """Yields the notes on how far the votes can be trusted. `histories` are of those scored."""
    chance = 1 / len(logits.asked.unique())
    weak = _weak_models(findings, settings, chance)
    if len(valuation.values) > 1 and are_auditions_short(histories):
        short = sum(history.is_undertrained for history in histories)
        yield Notice.of("short-auditions", short=short, clients=len(histories))
        # Its advice is to add data, which is not what is lacking.
        weak = (note for note in weak if note.code != "weak-auditions")
    if len(valuation.values) > 1 and any(history.is_private for history in histories):
        yield Notice.of("votes-under-noise")
    yield from weak
    worst = min(value.alone or 0 for value in valuation.values)
    reach = fmean((value.interval[1] - value.interval[0]) / 2 for value in valuation.values)
    if len(valuation.values) > 1 and skill(worst, chance) > _TOO_EASY:
        yield Notice.of("test-set-too-easy", worst=worst)
    elif moved >= _EVENED:
        yield Notice.of("shares-evened", moved=moved)
    elif reach * len(valuation.values) > _ROUGH:
        yield Notice.of("shares-rough", reach=reach)
    yield from _head_start(findings, chance)
    if len({history.evidence for history in histories}) > 1:
        kinds = ("samples", "private", "none")
        senders = {kind: [h.name for h in histories if h.evidence == kind] for kind in kinds}
        yield Notice.of("evidence-differs", **senders)
    held = held_classes(histories, settings, len(classes))
    yield from _thin_classes(held, logits, classes)
    if findings.shared:
        yield from _few_samples(findings.shared, classes)


def held_classes(
    histories: Sequence[ClientHistory], settings: ScoringSettings, classes: int
) -> list[bool]:
    """Whether any of these clients may hold each class."""
    # A noisy histogram hides a small class, and a missing one hides all.
    exact = [h.histogram for h in histories if h.histogram and h.evidence != "private"]
    if settings.evidence == "private" or len(exact) < len(histories):
        return [True] * classes
    return [any(counts) for counts in zip(*exact, strict=True)]


def earlier_notes(
    clients: Sequence[ClientResult],
    logits: Logits,
    findings: Findings,
    settings: ScoringSettings,
    classes: Sequence[str],
) -> Iterator[Notice]:
    """Yields the notes of methods 1 to 6. `clients` are those scored."""
    chance = 1 / len(logits.asked.unique())
    if all(client.share is None for client in clients):
        yield Notice.of("no-shares")
    else:
        yield from _weak_models(findings, settings, chance)
        yield from _weak_test_set(clients, chance)
    yield from _head_start(findings, chance)
    held = [any(parts) for parts in zip(*(c.class_fractions or () for c in clients), strict=True)]
    # A noisy histogram hides a small class, so with summaries any class may be held.
    is_private = settings.evidence == "private"
    yield from _thin_classes([is_held or is_private for is_held in held], logits, classes)
    if findings.shared:
        yield from _few_samples(findings.shared, classes)
        yield from _rare_classes(clients, classes)


def _weak_models(findings: Findings, settings: ScoringSettings, chance: float) -> Iterator[Notice]:
    readings = [batch.reads_others for batch in findings.batches.values()]
    if skill(findings.joint_accuracy, chance) < _WEAK_JOINT_MODEL:
        evidence = settings.evidence
        if evidence == "any":
            evidence = "private" if findings.near_copies is None else "samples"
        yield Notice.of("weak-joint-model", accuracy=findings.joint_accuracy, evidence=evidence)
    # The joint model has trained on the shared samples, but an audition has not seen the others'.
    elif readings and fmean(readings) < _WEAK_READING:
        yield Notice.of("weak-auditions")


def _head_start(findings: Findings, chance: float) -> Iterator[Notice]:
    if findings.head_start and skill(findings.head_start, chance) > _HEAD_START:
        yield Notice.of("head-start", probability=findings.head_start, chance=chance)


def _weak_test_set(clients: Sequence[ClientResult], chance: float) -> Iterator[Notice]:
    if len(clients) < 2:
        return
    accuracies = [client.audition_accuracy or 0 for client in clients]
    intervals = [client.share_interval for client in clients if client.share_interval]
    # Clients with few classes each are weak alone, but not together.
    best = max(*accuracies, chance + sum(client.shapley or 0 for client in clients))
    if skill(best, chance) < _WEAK_AUDITIONS:
        yield Notice.of("test-set-too-weak", best=best, chance=chance)
    elif skill(min(accuracies), chance) > _TOO_EASY:
        yield Notice.of("test-set-too-easy", worst=min(accuracies))
    elif max(low for low, _ in intervals) <= min(high for _, high in intervals):
        yield Notice.of("intervals-overlap")


def _thin_classes(held: Sequence[bool], logits: Logits, classes: Sequence[str]) -> Iterator[Notice]:
    def thin(sizes: Sequence[int]) -> dict[str, int]:
        rows = zip(classes, sizes, held, strict=True)
        return {name: size for name, size, is_held in rows if is_held and size < _THIN_CLASS}

    if missing := thin(logits.sizes(logits.asked)):
        yield Notice.of("classes-not-generated", sizes=missing)
    labelled = thin(logits.sizes(logits.labels))
    if unseen := {name: size for name, size in labelled.items() if name not in missing}:
        yield Notice.of("classes-not-recognised", sizes=unseen)


def _few_samples(shared: SharedCounts, classes: Sequence[str]) -> Iterator[Notice]:
    if few := [label for label, groups in enumerate(shared.groups) if 0 < groups < FEW_GROUPS]:
        yield Notice.of(
            "classes-from-few-samples",
            images={classes[label]: shared.images[label] for label in few},
            groups={classes[label]: shared.groups[label] for label in few},
        )


def _rare_classes(clients: Sequence[ClientResult], classes: Sequence[str]) -> Iterator[Notice]:
    counts = [[part * c.samples for part in c.class_fractions or ()] for c in clients]
    held = {n: sum(each) for n, *each in zip(classes, *counts, strict=True) if any(each)}
    total = sum(held.values())
    rare = {name: n / total for name, n in held.items() if n < _RARE * total / len(held)}
    if len(clients) > 1 and len(rare) >= _RARE * len(held):
        yield Notice.of("rare-classes", parts=rare)


def skill(accuracy: float, chance: float) -> float:
    """An accuracy as a part of the way from guessing to always being right."""
    return (accuracy - chance) / (1 - chance) if chance < 1 else 0
