import math

import pytest

from fedgant.cli.dashboard.curves import Charts, format_loss
from fedgant.common.documents.status import RoundSites, RoundStatus
from support.dashboards import training

CROWD = {f"site-{number}": number / 100 for number in range(1, 101)}


def losses_of(status, chosen="", with_chosen=None):
    return Charts.of(status, chosen, with_chosen).loss_by_site


def legend(chart):
    return {line.label: line.figure for line in chart.lines if line.label}


def test_a_high_loss_and_a_tiny_one_are_both_plain():
    chart = losses_of(training({"north": 1.7, "south": 0.00004}))
    assert list(chart.y_ticks) == ["0.00001", "0.0001", "0.001", "0.01", "0.1", "1", "10"]
    assert legend(chart) == {"north": "1.700", "south": "0.0000400", "All together": "0.800"}
    # Six powers of ten, from the top: 1 - log10(1.7) = 0.7696, and 1 - log10(0.00004) = 5.398.
    assert [line.points[-1][1] for line in chart.lines[:2]] == [12.83, 89.97]


@pytest.mark.parametrize("loss", [0.0, -1.0, 1e-300, 0.8, 1.0, 1e300, math.inf, math.nan])
def test_any_loss_stays_on_the_chart(loss):
    chart = losses_of(training({"a": loss, "b": 0.8}))
    assert 2 <= len(chart.y_ticks) <= 8
    assert all(0 <= y <= 100 for line in chart.lines for _, y in line.points)
    assert len(format_loss(loss)) < 12


def test_an_open_round_is_not_drawn():
    status = training({"a": 1.0, "b": 2.0})
    rounds = (*status.rounds, RoundStatus(round=4, state="training", train_loss=9))
    sites = (*status.round_sites, RoundSites(round=4, train_loss={"a": 9}))
    assert losses_of(status.model_copy(update={"rounds": rounds, "round_sites": sites})) == (
        losses_of(status)
    )


def test_a_client_that_fell_silent_has_the_round_of_its_figure():
    status = training({"a": 1.0, "b": 2.0})
    sites = (*status.round_sites[:2], RoundSites(round=3, train_loss={"a": 1.0}))
    assert (
        legend(losses_of(status.model_copy(update={"round_sites": sites})))["b"] == "2.000, round 2"
    )


def test_of_a_dozen_the_extremes_are_named():
    chart = losses_of(training(dict(list(CROWD.items())[:12])), chosen="site-5")
    assert list(legend(chart))[:5] == ["site-5", "site-12", "site-11", "site-2", "site-1"]
    assert sum(line.style == "faint" for line in chart.lines) == 7


def test_a_crowds_band_loses_no_spike_and_names_its_edges():
    status = training(CROWD, rounds=2000)
    sites = list(status.round_sites)
    spike = sites[1234].spread.model_copy(update={"highest": 100.0})
    sites[1234] = sites[1234].model_copy(update={"spread": spike})
    own = training({"site-7": 0.07}, rounds=2000)
    chart = losses_of(status.model_copy(update={"round_sites": sites}), "site-7", own)
    assert legend(chart) == {
        "site-7": "0.0700",
        "Median": "0.510",
        "Highest, now site-100": "1.000",
        "Lowest, now site-1": "0.0100",
        "All together": "0.800",
    }
    band = chart.lines[-1].points
    assert len(band) < 500
    assert min(y for _, y in band) == chart.y_ticks["100"]
