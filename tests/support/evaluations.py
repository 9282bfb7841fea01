"""Made-up reports with an evaluation, which the real arithmetic makes from made-up logits."""

import torch

from fedgant.common.documents.evaluation import Evaluation, SiteEvaluation
from fedgant.common.evaluation.findings import notes_about, warnings_about
from fedgant.common.evaluation.gain import gain_interval
from fedgant.common.evaluation.metrics import metrics_of, value_of
from fedgant.common.evaluation.sums import Sums
from support.reports import made_up_report

ALONE = (0.0, 1.0, 2.0)
"""The skill of each client's own model, as a multiple of the joint model's."""


def evaluated_report(
    names=("a", "b", "c"),
    classes=("normal", "tumour"),
    *,
    metric="balanced-accuracy",
    skill=2.0,
    images=400,
    is_multi_label=False,
    has_test_set=False,
    rounds=3,
):
    """Of two classes, the second has a tenth of the images. The last round but one is kept."""
    random, count = torch.Generator().manual_seed(0), len(classes)
    groups = torch.arange(images) // 4

    def draw():
        if is_multi_label:
            labels = (torch.rand(images // 4, count, generator=random) < 0.15).long()[groups]
            truth = labels - 0.5
        else:
            place = torch.arange(images // 4)
            labels = torch.where((place % 10 == 1) | (count > 2), place % count, 0)[groups]
            truth = torch.nn.functional.one_hot(labels, count).float()
        noise = torch.randn(images, count, generator=random)
        # A model with no skill always gives the commonest answer.
        prior = 0 if skill else -9.0 * (is_multi_label | (torch.arange(count) > 0))
        return labels, lambda factor=1: factor * skill * truth + noise + prior

    sites, sums = {}, []
    for place, name in enumerate(names):
        labels, logits = draw()
        joint, alone = logits(), logits(ALONE[place % len(ALONE)])
        sums.append(Sums.of(joint, labels, groups))
        own = Sums.of(alone, labels, groups)
        values = value_of(sums[-1], metric), value_of(own, metric)
        sites[name] = SiteEvaluation(
            joint=metrics_of(sums[-1], curves=False),
            alone=metrics_of(own, curves=False),
            gain=None if None in values else values[0] - values[1],
            gain_interval=gain_interval(joint, alone, labels, groups, metric),
        )
    pooled, (labels, logits) = metrics_of(sums[0].merge(*sums[1:])), draw()
    evaluation = Evaluation(
        metric=metric,
        round=rounds - 1,
        pooled=pooled,
        sites=sites,
        test=metrics_of(Sums.of(logits(), labels, None)) if has_test_set else None,
        warnings=warnings_about(
            pooled, classes, is_multi_label=is_multi_label, has_class_weights=False
        ),
        notes=notes_about(pooled, classes, metric),
    )
    report = made_up_report(names, classes, rounds)
    report["evaluation"] = evaluation.model_dump(mode="json")
    report["settings"]["evaluation"] |= {"metric": metric, "keep": "best", "holdout": 0.2}
    report["images"]["task"] = "multi-label" if is_multi_label else "single-label"
    for round_ in report["rounds"]:
        part = 1 - abs(round_["round"] - evaluation.round) / rounds / 3
        round_["held_out"] = part * pooled.value(metric)
        round_["held_out_by_site"] = {n: part * s.joint.value(metric) for n, s in sites.items()}
        if not has_test_set:
            round_ |= {"accuracy": None, "loss": None}
        elif metric != "accuracy":
            round_["test_metric"] = part * evaluation.test.value(metric)
    return report
