"""A run's status. The fields are explained in coordinator.proto, whose messages mirror these."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from fedgant.common.documents.amendment import Amendment
from fedgant.common.metrics import ACCURACY, LOSS, METRICS, ChosenMetric, Curve, chosen_metric
from fedgant.common.names import natural_order
from fedgant.common.text import format_duration

Phase = Literal["joining", "training", "scoring", "done", "failed"]
RoundStage = Literal["training", "aggregating", "done"]
AuditionStage = Literal["pending", "done", "rejected", "missed"]

RETRAINED = "Models retrained"
"""The label of the progress of scoring by retraining."""
MOST_NAMES_IN_BRIEF = 20
_MOST_SITES_IN_A_LINE = 4


class _Message(BaseModel):
    """The base of the status's parts.

    Protobuf leaves out empty fields, so each default below is protobuf's empty value.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)


class Progress(_Message):
    label: str
    done: int = 0
    total: int = 0
    seconds_left: float | None = None


class ClientStatus(_Message):
    name: str
    samples: int
    classes: int | None = None
    connected: bool | None = None
    audition: AuditionStage | None = None
    revoked: bool = False
    alone: float | None = None
    joint: float | None = None
    solo: AuditionStage | None = None
    state: str = ""
    device: str | None = None
    images_per_second: float | None = None
    task_progress: float | None = None
    last_contact: str | None = None
    train_loss: float | None = None

    @property
    def doing(self) -> str:
        return self.state + ("" if self.task_progress is None else f", {self.task_progress:.0%}")

    @property
    def speed(self) -> str | None:
        rate = self.images_per_second
        return None if rate is None else f"{rate:{',.0f' if rate >= 10 else '.2g'}} images/s"


class Alert(_Message):
    """Something that needs attention while the run goes on."""

    kind: str
    text: str
    clients: tuple[str, ...] = ()


class Spread(_Message):
    """How far apart the sites' values of a figure lie."""

    lowest: float = 0.0
    median: float = 0.0
    highest: float = 0.0
    lowest_site: str
    highest_site: str
    sites: int

    @classmethod
    def of(cls, figures: Mapping[str, float]) -> Self | None:
        if len(figures) < 2:
            return None
        ranked = sorted(zip(figures.values(), figures, strict=True))
        (lowest, lowest_site), (highest, highest_site) = ranked[0], ranked[-1]
        return cls(
            lowest=lowest,
            median=median(value for value, _ in ranked),
            highest=highest,
            lowest_site=lowest_site,
            highest_site=highest_site,
            sites=len(ranked),
        )

    @property
    def loss_range(self) -> str:
        return f"{self.lowest:.3g} to {self.highest:.3g}"


class RoundSites(_Message):
    """What the status has of a round beyond `RoundStatus`, which the report shows every member."""

    round: int
    picked: int = 0
    reported: int = 0
    train_loss: dict[str, float] = {}
    spread: Spread | None = None
    held_out_spread: Spread | None = None


class Rejection(_Message):
    """A client whose diff was rejected, and the reason."""

    name: str
    reason: str


class IgnoredPush(_Message):
    """Something that a client sent and that did not count, and the reason."""

    name: str
    round: int = 0
    reason: str


class RoundStatus(_Message):
    round: int
    state: RoundStage
    picked: tuple[str, ...] = ()
    reported: tuple[str, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    accuracy: float | None = None
    loss: float | None = None
    train_loss: float | None = None
    client_accuracy: float | None = None
    duration: float | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    test_metric: float | None = None
    held_out: float | None = None
    held_out_by_site: dict[str, float] = {}

    def value(self, curve: Curve) -> float | None:
        if curve.site is not None:
            return self.held_out_by_site.get(curve.site)
        value: float | None = getattr(self, curve.field)
        return value

    def summary(
        self, total_rounds: int, metric: str = ACCURACY.name, sites: RoundSites | None = None
    ) -> str:
        """The line for a round that has closed. The run's `metric` takes the place of accuracy."""
        chosen, train_loss = chosen_metric(metric), LOSS.format(self.train_loss)
        if sites and sites.spread:
            train_loss = f"{train_loss} ({sites.spread.loss_range})"
        counts = (sites.reported, sites.picked) if sites else (len(self.reported), len(self.picked))
        figures = {
            chosen.label: chosen.format(self.value(chosen.on_test_data)),
            **{m.label: m.format(self.value(m.on_test_data)) for m in METRICS if m is not ACCURACY},
            "train loss": train_loss,
            "reported": "/".join(map(str, counts)),
            "in": format_duration(self.duration or 0),
        }
        parts = (f"{label} {text}" for label, text in figures.items() if text)
        return "  ".join([self._title(total_rounds), *parts])

    def held_out_summary(self, total_rounds: int, metric: str, spread: Spread | None = None) -> str:
        """The line for a round whose model the clients have tested on their held-out images."""
        chosen, sites = chosen_metric(metric), self.held_out_by_site
        pooled = chosen.format(self.held_out) or "not defined"
        line = f"{self._title(total_rounds)}  held-out {chosen.label} {pooled}"
        if (spread := spread or Spread.of(sites)) and spread.sites > _MOST_SITES_IN_A_LINE:
            span = chosen.format_interval((spread.lowest, spread.highest))
            return f"{line}  ({span} at {spread.sites:,} clients)"
        each = (f"{name} {chosen.format(sites[name])}" for name in sorted(sites, key=natural_order))
        return f"{line}  ({', '.join(each)})" if sites else line

    def _title(self, total_rounds: int) -> str:
        return f"Round {self.round:>{len(str(total_rounds))}}/{total_rounds}"


def curve_points(curve: Curve, rounds: Iterable[RoundStatus]) -> list[tuple[int, float]]:
    """The rounds in which the curve has a finite value, each with that value."""
    values = ((round_.round, round_.value(curve)) for round_ in rounds)
    return [(number, y) for number, y in values if y is not None and math.isfinite(y)]


def is_judged(metric: ChosenMetric, rounds: Iterable[RoundStatus]) -> bool:
    """Whether any round has a value of the run's metric."""
    return any(round_.value(curve) is not None for round_ in rounds for curve in metric.curves)


def added_curves(metric: ChosenMetric, rounds: Sequence[RoundStatus]) -> list[Curve]:
    """The curves of a run's metric that have values. The test accuracy is shown in any case."""
    curves = (curve for curve in metric.curves if curve != ACCURACY.on_test_data)
    return [curve for curve in curves if curve_points(curve, rounds)]


class Contribution(_Message):
    """A client's scores in brief. The report's `ClientResult` has them in full."""

    name: str
    gant: float | None = None
    share: float | None = None
    payout: str | None = None
    flags: tuple[str, ...] = ()
    share_interval: tuple[float, ...] = ()
    share_on_test_data: float | None = None
    payout_interval: tuple[str, ...] = ()
    reason: str | None = None
    value_alone: float | None = None
    value_without: float | None = None
    owner: str | None = None


class RunStatus(_Message):
    run_id: str
    phase: Phase
    waiting_for: str = ""
    deadline: str | None = None
    error: str | None = None
    total_clients: int
    total_rounds: int
    progress: Progress | None = None
    clients: tuple[ClientStatus, ...] = ()
    rounds: tuple[RoundStatus, ...] = ()
    contributions: tuple[Contribution, ...] = ()
    notes: tuple[str, ...] = ()
    ignored: tuple[IgnoredPush, ...] = ()
    metric: str = "accuracy"
    kept_round: int | None = None
    warnings: tuple[str, ...] = ()
    currency: str | None = None
    method: str = "votes"
    amendments: tuple[Amendment, ...] = ()
    awaited: tuple[str, ...] = ()
    awaited_to: str = ""
    seconds_left: float | None = None
    seconds_left_omits: str = ""
    alerts: tuple[Alert, ...] = ()
    view: str = ""
    viewer: str = ""
    brief: bool = False
    unattended: bool = False
    round_sites: tuple[RoundSites, ...] = ()
    may_end_sooner: bool = False
    losses_hidden_by: str = ""

    @property
    def time_left(self) -> str:
        """For the whole run, in words. Empty if it is not known."""
        if self.seconds_left is None:
            return ""
        then = f", and then {self.seconds_left_omits}" if self.seconds_left_omits else ""
        about = "up to" if self.may_end_sooner else "about"
        return f"{about} {format_duration(max(1, round(self.seconds_left)))}{then}"

    @property
    def is_over(self) -> bool:
        return self.phase in ("done", "failed")

    @property
    def best_round(self) -> int | None:
        """The kept round, unless no round had a figure to be judged by."""
        return self.kept_round if is_judged(chosen_metric(self.metric), self.rounds) else None

    def only_round(self, number: int) -> Self:
        rounds = tuple(round_ for round_ in self.rounds if round_.round == number)
        ignored = tuple(push for push in self.ignored if push.round == number)
        sites = tuple(sites for sites in self.round_sites if sites.round == number)
        return self.model_copy(update={"rounds": rounds, "round_sites": sites, "ignored": ignored})
