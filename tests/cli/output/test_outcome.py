"""The end of a run in the terminal, with its report at hand and from the status alone."""

import pytest

from fedgant.cli.output.views import print_status
from fedgant.common.documents.report import Report
from fedgant.common.documents.status import RunStatus
from support.evaluations import evaluated_report


@pytest.fixture
def printed(capsys):
    def lines(content, has_report=True):
        report = Report.model_validate(content)
        metric, sites = report.evaluation.metric, report.evaluation.sites
        status = RunStatus(
            run_id="run",
            phase="done",
            total_clients=3,
            total_rounds=3,
            rounds=report.rounds,
            round_sites=[{"round": r.round, "picked": 3, "reported": 3} for r in report.rounds],
            clients=[
                {
                    "name": n,
                    "samples": 9,
                    "alone": s.alone.value(metric),
                    "joint": s.joint.value(metric),
                }
                for n, s in sites.items()
            ],
            contributions=[{"name": c.name, "share": c.share} for c in report.clients],
            metric=metric,
            kept_round=report.evaluation.round,
            warnings=report.evaluation.warnings,
        )
        print_status(status, report if has_report else None)
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line]

    return lines


@pytest.mark.parametrize("has_report", [True, False])
def test_a_useless_model_is_called_so_first_and_its_accuracy_is_no_boast(printed, has_report):
    lines = printed(evaluated_report(metric="accuracy", skill=0), has_report)
    assert lines[1].startswith("Warning: The model is, in practice, no better")
    figure = ", at 50.0% held-out balanced accuracy" if has_report else ""
    assert lines[-1] == (
        f"Done after 3 rounds. The model is that of round 2, the best{figure}. Read the warnings "
        "above before you use it."
    )


def test_with_a_rare_class_the_last_lines_say_how_much_of_it_is_found(printed):
    report = evaluated_report(metric="accuracy")
    pooled, lines = report["evaluation"]["pooled"], printed(report)
    (_, alarms), (_, found) = pooled["confusion"]
    assert (
        f"On the clients' held-out images, the model finds {found} of 120 images of 'tumour', "
        f"with {alarms} false alarms."
    ) in lines
    assert lines[-1].endswith(f"at {pooled['balanced_accuracy']:.1%} held-out balanced accuracy.")


def test_alone_is_set_against_joint(printed):
    report = evaluated_report(metric="auroc")
    site = report["evaluation"]["sites"]["a"]
    row = f"a {site['alone']['auroc']:.3f} {site['joint']['auroc']:.3f} {site['gain']:+.3f}"
    assert "{} {:+.3f} to {:+.3f} Gained".format(row, *site["gain_interval"]) in printed(report)
    assert any(line.startswith("These gains are on the high side.") for line in printed(report))
    lines = printed(report, has_report=False)
    assert row in lines
    assert "A small gain or loss could be chance. The report says which are." in lines
    assert lines[-1].endswith(f"at {report['rounds'][1]['held_out']:.3f} held-out AUROC.")


def test_a_round_that_nothing_judged_is_not_called_the_best(printed):
    report = evaluated_report()
    report["evaluation"] |= {"pooled": None, "sites": {}}
    report["clients"] = []
    for round_ in report["rounds"]:
        round_ |= {"held_out": None, "held_out_by_site": {}}
    lines = printed(report)
    assert lines[-1] == "Done after 3 rounds."
    assert "best" not in "".join(lines)
