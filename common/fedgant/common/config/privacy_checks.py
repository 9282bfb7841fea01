"""What differential privacy and secure aggregation cannot be used with.

docs/privacy.md has the same table.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fedgant.common.config.settings import Settings
from fedgant.common.limits import MAX_MASKING_CLIENTS, MIN_SUMMED


@dataclass(frozen=True)
class Conflict:
    """A setting, and why each protection rules it out. An empty reason means that it does not."""

    key: str
    is_used: Callable[[Settings], object]
    fix: str
    with_epsilon: str = ""
    with_masks: str = ""


_OF_TWO_CLASSES = ("auroc", "f1")
_TOO_FEW = "a sum of two diffs would show each client the other's"

CONFLICTS = (
    Conflict(
        "scoring.evidence",
        lambda settings: settings.scoring.evidence == "samples",
        "use private, or none with scoring.method: retraining",
        with_epsilon="samples sends images as they are, which no epsilon can cover",
    ),
    Conflict(
        "evaluation.metric",
        lambda settings: settings.evaluation.metric == "auprc",
        "use balanced-accuracy",
        with_epsilon="auprc rests on the few highest scores, which the noise would swamp",
    ),
    Conflict(
        "evaluation.metric",
        lambda settings: (
            settings.evaluation.metric in _OF_TWO_CLASSES and settings.scoring.retrains
        ),
        "use balanced-accuracy",
        with_epsilon="retraining's noisy reports count only right and wrong answers",
    ),
    Conflict(
        "scoring.method",
        lambda settings: settings.scoring.retrains and settings.data.task == "multi-label",
        "leave it out, for a run with no shares",
        with_epsilon="the noise for many labels an image would swamp retraining's reports",
    ),
    Conflict(
        "training.local_layers",
        lambda settings: settings.training.local_layers,
        "leave it out",
        with_epsilon="a site fits those layers again to each model that it tests, which the "
        "budget does not cover",
        with_masks="each client would train another model, so none could check that the "
        "coordinator has not made all diffs but one zero",
    ),
    Conflict(
        "training.scaffold",
        lambda settings: settings.training.scaffold,
        "leave it out, or use training.fedprox_mu",
        with_epsilon="its corrections would add each round's noise to the next round again",
        with_masks="its corrections are made from each client's own diff",
    ),
    Conflict(
        "compression.diffs",
        lambda settings: settings.compression.diffs == "sparse",
        "leave it out",
        with_epsilon="sparse keeps the largest changes, which are then mostly noise",
    ),
    Conflict(
        "compression.diffs",
        lambda settings: settings.compression.diffs != "none",
        "leave it out",
        with_masks="a masked diff is random from end to end, and cannot be made smaller",
    ),
    Conflict(
        "federation.aggregator",
        lambda settings: settings.federation.aggregator != "mean",
        "use mean",
        with_masks="the median and the trimmed mean compare single diffs, and only their sum can "
        "be read",
    ),
    Conflict(
        "federation.max_norm_ratio",
        lambda settings: settings.federation.max_norm_ratio not in (None, 10),
        "leave it out",
        with_masks="it measures single diffs, and only their sum can be read",
    ),
    Conflict(
        "scoring.local_model",
        lambda settings: settings.scoring.local_model == "last-round",
        "use audition",
        with_masks="last-round needs each client's own diff",
    ),
    Conflict(
        "federation.clients",
        lambda settings: settings.federation.clients < MIN_SUMMED,
        f"have {MIN_SUMMED} or more",
        with_masks=_TOO_FEW,
    ),
    Conflict(
        "federation.per_round",
        lambda settings: settings.federation.picks < MIN_SUMMED <= settings.federation.clients,
        f"pick {MIN_SUMMED} or more",
        with_masks=_TOO_FEW,
    ),
    Conflict(
        "federation.per_round",
        lambda settings: settings.federation.picks > MAX_MASKING_CLIENTS,
        f"pick {MAX_MASKING_CLIENTS} or fewer",
        with_masks="each client of a round masks with every other, which takes too long in a crowd",
    ),
    Conflict(
        "federation.quorum",
        lambda settings: (
            (quorum := settings.federation.quorum)
            and quorum < max(MIN_SUMMED, settings.federation.picks // 2 + 1)
        ),
        "raise it, or leave it out",
        with_masks=f"a sum needs {MIN_SUMMED} diffs or more, and over half of a round's clients",
    ),
)


def problem_with_metric(settings: Settings, classes: int) -> str | None:
    """Apart from `problems_with`, since the classes may be known only from the data."""
    metric = settings.evaluation.metric
    is_binary = classes == 2 and settings.data.task != "multi-label"
    if is_binary or not (settings.privacy.epsilon and metric in _OF_TWO_CLASSES):
        return None
    return (
        f"evaluation.metric: with privacy.epsilon, the sites' noisy counts give {metric} only for "
        "two classes and one label an image; use balanced-accuracy"
    )


def problems_with(settings: Settings) -> Iterator[str]:
    privacy = settings.privacy
    for conflict in (conflict for conflict in CONFLICTS if conflict.is_used(settings)):
        for key, is_on, reason in (
            ("epsilon", privacy.epsilon, conflict.with_epsilon),
            ("secure_aggregation", privacy.secure_aggregation, conflict.with_masks),
        ):
            if is_on and reason:
                yield f"{conflict.key}: with privacy.{key}, {reason}; {conflict.fix}"
    owners = settings.scoring.owners.values()
    members = settings.federation.clients - sum(len(clients) - 1 for clients in owners)
    is_balanced = settings.training.class_weights == "balanced"
    if is_balanced and members == 2 and not privacy.show_class_counts:
        yield (
            "training.class_weights: with privacy.show_class_counts: false and two members, each "
            "member could work out the other's class counts from balanced weights; give the "
            "weights by class, as in {positive: 20}"
        )
