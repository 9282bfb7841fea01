"""The end of a run in the terminal: the model's warnings, who gained, the shares and the result."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedgant.cli.output.evaluation import print_notes, print_warnings
from fedgant.cli.output.terminal import print_table, say
from fedgant.common.documents.report import Report, read_report
from fedgant.common.documents.status import ClientStatus, Contribution, RunStatus
from fedgant.common.errors import InputError
from fedgant.common.metrics import ACCURACY, ChosenMetric, chosen_metric
from fedgant.common.text import counted, figure, listed, money
from fedgant.server.presentation.gains import Gain, Gains
from fedgant.server.presentation.quality import Quality, Tested
from fedgant.server.presentation.terms import Terms


def report_if_readable(file: Path) -> Report | None:
    """The outcome is printed from the status alone if the report is gone, or another user's."""
    try:
        return read_report(file)
    except InputError:
        return None


def print_model_warnings(warnings: Sequence[str]) -> None:
    if warnings:
        say()
    print_warnings(warnings)


def print_outcome(status: RunStatus, report: Report | None) -> None:
    """Prints all that follows the model's warnings. The report, if at hand, adds the intervals."""
    quality = Quality.of(report) if report else None
    _print_gains(status, report, bool(quality and quality.is_judged_by_misleading_accuracy))
    print_scores(status.clients, status.contributions, status.notes, status)
    if quality and quality.sets and quality.sets[0].is_imbalanced:
        _print_weakest_class(quality.sets[0])
    if report and report.evaluation:
        print_notes(report.evaluation.notes)
    print_advice(report)
    if spent := [client.privacy for client in (report.clients if report else ()) if client.privacy]:
        say(
            f"No client spent more than epsilon {max(one.epsilon for one in spent):.4g}, at delta "
            f"{spent[0].delta:g}, for each of its images."
        )
    say(_closing_line(status, quality), style="bold")


def print_scores(
    members: Sequence[ClientStatus],
    contributions: Sequence[Contribution],
    notes: Sequence[str],
    run: RunStatus | None = None,
) -> None:
    """`run` gives the currency, and says what the values alone and without measure."""
    ranked = sorted(contributions, key=lambda entry: -(entry.share or 0))
    if ranked:
        _print_shares({client.name: client for client in members}, ranked, run)
    say()
    holders = defaultdict[str, list[str]](list)
    for entry in ranked:
        for flag in entry.flags:
            holders[flag].append(entry.name)
    for flag, names in holders.items():
        who = "Every client" if len(names) == len(ranked) > 1 else listed(names, len(names))
        say(f"{who}: {flag}", style="yellow")
    for note in notes:
        say(note, style="yellow")


def _print_shares(
    clients: Mapping[str, ClientStatus], ranked: Sequence[Contribution], run: RunStatus | None
) -> None:
    retrains = bool(run and run.method == "retraining")
    measure = run.metric if run and retrains and run.metric != ACCURACY.name else None
    metric = chosen_metric(measure or "balanced-accuracy")

    def row(entry: Contribution) -> dict[str, str | None]:
        interval = " to ".join(f"{end:.1%}" for end in entry.share_interval)
        return {
            "Client": entry.name,
            "Owner": entry.owner,
            "Range": money(*entry.payout_interval) or interval,
            "Payout": entry.payout and money(entry.payout),
            "Share": figure(entry.share, ".1%"),
            "Alone": metric.format(entry.value_alone),
            "Without": metric.format(entry.value_without),
            "Images": f"{clients[entry.name].samples:,}",
            "Classes": figure(clients[entry.name].classes, "d"),
            "GANT": figure(entry.gant, ".3f"),
            "On test data": figure(entry.share_on_test_data, ".1%"),
        }

    is_paid = any(entry.payout for entry in ranked)
    title = f"Payouts in {run.currency}" if run and run.currency and is_paid else ""
    print_table(map(row, ranked), ["Client", "Owner"], title)
    if any(entry.value_alone is not None for entry in ranked):
        basis = "measured on the clients' images" if retrains else "estimated on generated images"
        say(f"Alone and Without are the {metric.label} of a client and of all the others, {basis}.")
        if any(entry.owner for entry in ranked):
            say("A client with an owner shows those of all that owner's clients together.")
    if any(entry.reason for entry in ranked):
        say("The report gives each client's reason.")


def print_advice(report: Report | None) -> None:
    for advice in report.advice if report else ():
        say(f"For the operator: {advice}")


def _print_gains(status: RunStatus, report: Report | None, with_balanced: bool) -> None:
    metric = chosen_metric(status.metric)
    evaluation = report.evaluation if report else None
    gains = Gains.of(evaluation) if evaluation else Gains.in_status(status.clients)
    if not any(site.joint is not None or site.alone is not None for site in gains.sites):
        return
    is_judged = bool(evaluation and gains.compared)
    is_noisy = bool(report and Terms.of(report).is_private)
    rows = (
        _gain_row(site, metric, is_judged, is_noisy) | (_balanced(site) if with_balanced else {})
        for site in gains.sites
    )
    title = f"{metric.title} on each client's held-out images"
    print_table(rows, ["Client", "Verdict"], title)
    if gains.compared and not evaluation:
        say("A small gain or loss could be chance. The report says which are.")
    elif gains.compared and report and (caveat := gains.caveat(report)):
        say(caveat)


def _gain_row(
    site: Gain, metric: ChosenMetric, is_judged: bool, is_noisy: bool
) -> dict[str, str | None]:
    return {
        "Client": site.name,
        "Alone": metric.format(site.alone),
        "Joint": metric.format(site.joint),
        "Joint, range": metric.format_interval(site.joint_interval) if is_noisy else None,
        "Gain": metric.format_gain(site.gain),
        "Interval": " to ".join(map(metric.format_gain, site.interval or ())),
        "Verdict": site.verdict if is_judged else None,
    }


def _balanced(site: Gain) -> dict[str, str | None]:
    return {
        "Balanced, alone": figure(site.balanced_alone, ".1%"),
        "Balanced, joint": figure(site.balanced_joint, ".1%"),
    }


def _print_weakest_class(tested: Tested) -> None:
    """With two classes, that is the one to find."""
    for figures in [tested.positive] if tested.positive else tested.weakest("recall", 1):
        if figures.images and figures.found is not None:
            alarms = figures.false_alarms
            say(
                f"On {tested.place}, the model finds {tested.about}{figures.found:,} of "
                f"{counted(figures.images, 'image')} of {figures.name!r}"
                + ("" if tested.positive else ", its weakest class")
                + (
                    "."
                    if alarms is None
                    else f", with {tested.about}{counted(alarms, 'false alarm')}."
                )
            )


def _closing_line(status: RunStatus, quality: Quality | None) -> str:
    result = _result(status, quality)
    line = f"Done after {counted(len(status.rounds), 'round')}"
    if best := status.best_round:
        line += f". The model is that of round {best}, the best"
    line += f", at {result}." if result else "."
    return f"{line} Read the warnings above before you use it." if status.warnings else line


def _result(status: RunStatus, quality: Quality | None) -> str | None:
    """The model's figure in words. An accuracy is left out where the model has a warning."""
    metric = chosen_metric(status.metric)
    if quality and quality.sets:
        if not (summary := quality.summary):
            return None
        if quality.sets[0].metrics.noise:
            metric, ends = summary.metric, summary.metric.format_interval(summary.interval)
            return f"about {metric.format(summary.value)} held-out {metric.label} ({ends})"
        metric, found = summary.metric, [(summary.value, quality.sets[0].label)]
    else:
        number = status.kept_round or len(status.rounds)
        found = [
            (value, label)
            for round_ in status.only_round(number).rounds
            for curve, label in zip(metric.curves, ("held-out", "test"), strict=True)
            if (value := round_.value(curve)) is not None
        ]
    if not found or (status.warnings and metric.name == ACCURACY.name):
        return None
    value, label = found[0]
    return f"{metric.format(value)} {label} {metric.label}"
