"""The state of a run, which is its events folded together by `apply`."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import assert_never

from fedgant.common.config.settings import Settings
from fedgant.common.documents.status import Phase, RoundStage
from fedgant.common.metrics import Mean, MetricValues
from fedgant.common.plan import Plan
from fedgant.server.logic import events
from fedgant.server.logic.events import AUDITION, Diff, Event, Inspection, Record, StoredSums

REMEMBERED_ROUNDS = 8
"""How many rounds back a diff is compared with, beyond its client's audition and latest diff."""
TEST_METRIC = "test_metric"
"""Where a round's `evaluation` has the run's metric, unless that is accuracy."""
_LONG_ABSENCE_SECONDS = 20.0
"""An absence of the coordinator that may have cut its clients' connections and uploads."""


class Charter(Record):
    """What is fixed when a run is created."""

    settings: Settings
    plan: Plan
    initial_model: str
    shard_sizes: tuple[int, ...] = ()
    sites: tuple[str, ...] = ()
    """The --data paths of `fedgant run`."""
    frozen: tuple[str, ...] | None = None
    """The tensors that never change. Formats 1 to 4 do not say."""
    terms: str = ""
    """The settings as clients are told them, which their receipts hash. Format 1 has none."""


@dataclass(frozen=True)
class Client:
    """What the run has on record about one client."""

    name: str
    ticket_hash: str
    samples: int
    shard: int | None
    fingerprint: str | None
    histogram: tuple[int, ...] | None = None
    evidence: str | None = None
    """Its sample batch or private summary."""
    sample_groups: tuple[int, ...] = ()
    """How many groups its sample batch has in each class, if its data has groups."""
    audition: Diff | None = None
    audition_rejection: str | None = None
    evaluates: bool = False
    """Whether it has held-out images."""
    alone: StoredSums | None = None
    """How its audition model did on them."""

    @property
    def has_auditioned(self) -> bool:
        return None not in (self.audition, self.histogram, self.evidence)


@dataclass(frozen=True)
class SiteTests:
    """One evaluation: the clients' tests of one model on their held-out images."""

    round: int
    """The one that made the model."""
    is_final: bool
    asked: frozenset[str]
    opened_at: float
    answers: Mapping[str, StoredSums | None] = field(default_factory=dict)
    """None for sums that were unusable."""
    is_open: bool = True
    value: float | None = None
    comparable: float | None = None

    @property
    def sums(self) -> dict[str, StoredSums]:
        return {name: sums for name, sums in self.answers.items() if sums}

    def awaits(self, name: str) -> bool:
        return self.is_open and name in self.asked and name not in self.answers


@dataclass(frozen=True)
class Round:
    """What the run has on record about one round."""

    number: int
    picked: tuple[str, ...]
    base_model: str
    opened_at: float
    stand_ins: Mapping[str, float] = field(default_factory=dict)
    """When each was picked."""
    stage: RoundStage = "training"
    diffs: Mapping[str, Diff] = field(default_factory=dict)
    rejections: Mapping[str, str] = field(default_factory=dict)
    excluded: Mapping[str, Diff] = field(default_factory=dict)
    """Accepted, and then rejected for their size."""
    evaluation: MetricValues | None = None
    duration: float | None = None
    bytes_down: int = 0
    inspections: Mapping[str, Inspection] = field(default_factory=dict)
    sketches: str | None = None
    model: str = ""
    """The one that it made."""
    tests: SiteTests | None = None

    def awaits(self, name: str) -> bool:
        answered = name in self.diffs or name in self.rejections
        return self.stage == "training" and not answered and name in self.picked


@dataclass(frozen=True)
class State:
    """A run as its events so far have left it."""

    charter: Charter
    model: str
    """The current global model."""
    started_at: float = 0.0
    returned_at: float = -math.inf
    """When the coordinator's latest long absence ended."""
    clients: Mapping[str, Client] = field(default_factory=dict)
    """In order of arrival."""
    rounds: tuple[Round, ...] = ()
    ignored: Mapping[tuple[str, int, str], str] = field(default_factory=dict)
    """The reason, by client, round and fault."""
    refusals: tuple[events.TermsRefused, ...] = ()
    """Of the clients that have not joined since."""
    balanced_weights: tuple[float, ...] = ()
    final_tests: SiteTests | None = None
    stopped_after: int | None = None
    stopped_by: str | None = None
    is_hurried: bool = False
    """The operator has told it to stop, so no evaluation waits long for a client that is away."""
    scores: events.RunScored | None = None
    collected: frozenset[str] = frozenset()
    finished: bool = False
    failure: str | None = None

    @classmethod
    def initial(cls, charter: Charter) -> "State":
        return cls(charter, charter.initial_model)

    @property
    def settings(self) -> Settings:
        return self.charter.settings

    @property
    def open_round(self) -> Round | None:
        return self.rounds[-1] if self.rounds and self.rounds[-1].stage != "done" else None

    @property
    def rounds_done(self) -> int:
        return len(self.rounds) - (self.open_round is not None)

    @property
    def total_rounds(self) -> int:
        return self.stopped_after or self.settings.federation.rounds

    @property
    def phase(self) -> Phase:
        if self.failure:
            return "failed"
        if self.scores:
            return "done"
        if self.rounds_done == self.total_rounds:
            return "scoring"
        return "training" if self.rounds else "joining"

    @property
    def awaits_counts(self) -> bool:
        return self.charter.plan.balances_classes and not self.balanced_weights

    @property
    def latest_tests(self) -> SiteTests | None:
        return self.final_tests or (self.rounds[-1].tests if self.rounds else None)

    @property
    def open_tests(self) -> SiteTests | None:
        """`fedgant score` may make the result without them, and then they take no more answers."""
        tests = self.latest_tests
        return tests if tests and tests.is_open and not self.scores else None

    def held_out_values(self) -> dict[int, float]:
        """The metric on the held-out images, by round, in a form that compares between rounds."""
        values = {r.number: r.tests.comparable for r in self.rounds if r.tests}
        return {number: value for number, value in values.items() if value is not None}

    def judged_values(self) -> dict[int, float]:
        """The metric by round: on the held-out images or, if they give none, on the test set."""
        key = "accuracy" if self.settings.evaluation.metric == "accuracy" else TEST_METRIC
        tested = (r for r in self.rounds if r.evaluation and key in r.evaluation)
        return self.held_out_values() or {r.number: (r.evaluation or {})[key] for r in tested}

    @property
    def kept_round(self) -> int:
        """The round whose model is the result, or would be if the run ended now."""
        is_best = self.settings.evaluation.keep == "best"
        return (is_best and best_round(self.judged_values())) or self.rounds_done

    @property
    def final_model(self) -> str:
        return self.model_of(self.kept_round)

    def model_of(self, round_number: int) -> str:
        return self.rounds[round_number - 1].model if round_number else self.model

    def final_sums(self) -> dict[str, StoredSums]:
        """Each client's sums for the final model, once the rounds are over.

        A client that missed the last evaluation may have tested the same model in its round.
        """
        if self.rounds_done < self.total_rounds:
            return {}
        evaluations = self.rounds[self.kept_round - 1].tests, self.final_tests
        return {name: sums for tests in evaluations if tests for name, sums in tests.sums.items()}

    def mean_over(self, round_: Round, figure: Callable[[Diff], float]) -> float | None:
        """Averages a figure that each client sent with its diff, weighted by their images."""
        parts = [Mean.of(figure(d), self.clients[name].samples) for name, d in round_.diffs.items()]
        return Mean.merge(*parts).value if parts else None

    def train_loss(self, round_: Round) -> float | None:
        return self.mean_over(round_, lambda diff: diff.epoch_losses[-1])

    def last_reports(self) -> dict[str, Round]:
        """For each client, the latest round that accepted a diff from it."""
        return {name: round_ for round_ in self.rounds for name in round_.diffs}


def best_round(values: Mapping[int, float]) -> int | None:
    """The round with the highest value. Among equals it is the latest, which has trained most."""
    return max(values, key=lambda number: (values[number], number), default=None)


def apply(state: State, event: Event) -> State:
    match event:
        case events.RunStarted():
            return _start(state, event.at)
        case events.DeadlinesMoved():
            return _move_deadlines(state, event)
        case events.ClientJoined():
            new = Client(event.name, "", event.samples, event.shard, event.fingerprint)
            client = new if event.afresh else state.clients.get(event.name, new)
            state = replace(state, refusals=tuple(r for r in state.refusals if r.name != new.name))
            client = replace(client, evaluates=client.evaluates or event.evaluates)
            return _with_client(state, replace(client, ticket_hash=event.ticket_hash))
        case events.TermsRefused():
            return replace(state, refusals=(*state.refusals, event))
        case events.HistogramReceived():
            return _with_client(state, replace(state.clients[event.name], histogram=event.counts))
        case events.SamplesReceived():
            client = replace(state.clients[event.name], evidence=event.file)
            return _with_client(state, replace(client, sample_groups=event.class_groups))
        case events.SummaryReceived():
            client = replace(state.clients[event.name], evidence=event.file)
            return _with_client(state, replace(client, histogram=event.histogram))
        case events.ClassWeightsSet():
            return replace(state, balanced_weights=event.weights, started_at=event.at)
        case events.DiffAccepted():
            return _accept(state, event)
        case events.DiffRejected():
            return _reject(state, event)
        case events.DiffExcluded():
            return _exclude(state, event)
        case events.PushIgnored():
            key = event.name, event.round, event.fault
            return replace(state, ignored={**state.ignored, key: event.reason})
        case events.RoundOpened():
            opened = Round(len(state.rounds) + 1, event.picked, state.model, event.at)
            return replace(state, rounds=(*state.rounds, opened))
        case events.StandInsPicked():
            picked = tuple(sorted((*state.rounds[-1].picked, *event.picked)))
            stand_ins = {**state.rounds[-1].stand_ins, **dict.fromkeys(event.picked, event.at)}
            return _with_round(state, replace(state.rounds[-1], picked=picked, stand_ins=stand_ins))
        case events.RoundSealed():
            return _with_round(state, replace(state.rounds[-1], stage="aggregating"))
        case events.RoundClosed():
            closed = replace(
                state.rounds[-1],
                stage="done",
                evaluation=event.evaluation,
                duration=event.at - state.rounds[-1].opened_at,
                bytes_down=event.bytes_down,
                inspections=event.inspections,
                sketches=event.sketches,
                model=event.model,
            )
            return replace(_with_round(state, closed), model=event.model)
        case events.EvaluationOpened():
            asked = frozenset(name for name, client in state.clients.items() if client.evaluates)
            number = state.kept_round if event.final else state.rounds_done
            return _with_tests(state, SiteTests(number, event.final, asked, event.at))
        case events.SumsReceived():
            return _take_sums(state, event)
        case events.EvaluationClosed():
            return _close_tests(state, event)
        case events.RunStopped():
            is_news = event.last_round != state.stopped_after
            return replace(
                state,
                stopped_after=event.last_round,
                stopped_by=event.cause if is_news else state.stopped_by,
                is_hurried=event.cause == "operator",
                rounds=state.rounds[: event.last_round],
                failure=None,
            )
        case events.RunScored():
            return replace(state, scores=event)
        case events.ResultsCollected():
            return replace(state, collected=state.collected | {event.name})
        case events.RunFinished():
            return replace(state, finished=True)
        case events.RunFailed():
            return replace(state, failure=event.reason)
    assert_never(event)


def replay(charter: Charter, history: Iterable[Event]) -> State:
    return functools.reduce(apply, history, State.initial(charter))


def _start(state: State, now: float) -> State:
    """Applies a start or a resume, which restarts the deadlines.

    After a failure, clients whose diffs were rejected may try again.
    """
    if round_ := state.open_round:
        rejections = {} if state.failure else round_.rejections
        stand_ins = dict.fromkeys(round_.stand_ins, now)
        state = _with_round(
            state, replace(round_, opened_at=now, stand_ins=stand_ins, rejections=rejections)
        )
    if tests := state.open_tests:
        state = _with_tests(state, replace(tests, opened_at=now))
    return replace(state, started_at=now, returned_at=-math.inf, failure=None)


def _move_deadlines(state: State, event: events.DeadlinesMoved) -> State:
    by = event.seconds
    if round_ := state.open_round:
        stand_ins = {name: at + by for name, at in round_.stand_ins.items()}
        moved = replace(round_, opened_at=round_.opened_at + by, stand_ins=stand_ins)
        state = _with_round(state, moved)
    if tests := state.open_tests:
        state = _with_tests(state, replace(tests, opened_at=tests.opened_at + by))
    returned_at = event.at if by >= _LONG_ABSENCE_SECONDS else state.returned_at + by
    return replace(state, started_at=state.started_at + by, returned_at=returned_at)


def _accept(state: State, event: events.DiffAccepted) -> State:
    if event.round == AUDITION:
        return _with_client(state, replace(state.clients[event.name], audition=event.diff))
    round_ = state.rounds[event.round - 1]
    return _with_round(state, replace(round_, diffs={**round_.diffs, event.name: event.diff}))


def _reject(state: State, event: events.DiffRejected) -> State:
    if event.round == AUDITION:
        client = replace(state.clients[event.name], audition_rejection=event.reason)
        return _with_client(state, client)
    round_ = state.rounds[event.round - 1]
    rejections = {**round_.rejections, event.name: event.reason}
    return _with_round(state, replace(round_, rejections=rejections))


def _exclude(state: State, event: events.DiffExcluded) -> State:
    round_ = state.rounds[-1]
    diffs = dict(round_.diffs)
    excluded = {**round_.excluded, event.name: diffs.pop(event.name)}
    rejections = {**round_.rejections, event.name: event.reason}
    return _with_round(
        state, replace(round_, diffs=diffs, excluded=excluded, rejections=rejections)
    )


def _take_sums(state: State, event: events.SumsReceived) -> State:
    if event.round == AUDITION:
        return _with_client(state, replace(state.clients[event.name], alone=event.sums))
    if not (tests := state.open_tests):
        raise ValueError(f"{event.name} sends sums, and no evaluation is open")
    return _with_tests(state, replace(tests, answers={**tests.answers, event.name: event.sums}))


def _close_tests(state: State, event: events.EvaluationClosed) -> State:
    if not (tests := state.open_tests):
        raise ValueError("an evaluation closes, and none is open")
    if not tests.is_final:
        duration = (state.rounds[-1].duration or 0) + event.at - tests.opened_at
        state = _with_round(state, replace(state.rounds[-1], duration=duration))
    closed = replace(tests, is_open=False, value=event.value, comparable=event.comparable)
    return _with_tests(state, closed)


def _with_tests(state: State, tests: SiteTests) -> State:
    if tests.is_final:
        return replace(state, final_tests=tests)
    return _with_round(state, replace(state.rounds[-1], tests=tests))


def _with_client(state: State, client: Client) -> State:
    return replace(state, clients={**state.clients, client.name: client})


def _with_round(state: State, round_: Round) -> State:
    rounds = (*state.rounds[: round_.number - 1], round_, *state.rounds[round_.number :])
    return replace(state, rounds=rounds)
