"""The state of a run, which is its events folded together by `transitions.apply`."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from fedgant.common.config.settings import Settings
from fedgant.common.documents.amendment import Amendment, Change
from fedgant.common.documents.spending import Spending
from fedgant.common.documents.status import Phase, RoundStage
from fedgant.common.metrics import Mean, MetricValues
from fedgant.common.names import natural_order
from fedgant.common.plan import Choice, Plan
from fedgant.server.logic import events
from fedgant.server.logic.events import Diff, Inspection, Record, StoredSums
from fedgant.server.logic.masking_state import Masking
from fedgant.server.logic.members import Member, members_of
from fedgant.server.logic.retraining_state import Bundle, Retraining

REMEMBERED_ROUNDS = 8
"""How many rounds back a diff is compared with, beyond its client's audition and latest diff."""
TEST_METRIC = "test_metric"
"""Where a round's `evaluation` has the run's metric, unless that is accuracy."""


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
    local: tuple[str, ...] = ()
    """The tensors that each site keeps. In a stored model they have their starting values."""
    terms: str = ""
    """The settings as clients are told them, which their receipts hash. Format 1 has none."""
    is_untrained: bool = False
    """With retraining: the initial model's head is known to be random."""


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
    rounds_before: int = 0
    """How many had opened before it joined."""
    solos: Mapping[int, str] = field(default_factory=dict)
    """For retraining: the diff of the model that it trained alone, by fold."""
    solo_rejection: str | None = None
    has_late_solos: bool = False
    """It sent one after it could have seen a joint model."""
    choice: Choice | None = None
    """What it sends, if the run leaves the evidence to each client."""
    spending: Spending | None = None
    max_rounds: int = 0
    """As in `ClientJoined`."""

    @property
    def withholds_evidence(self) -> bool:
        return self.choice is not None and self.choice.evidence == "none"

    @property
    def has_auditioned(self) -> bool:
        has_evidence = self.withholds_evidence or None not in (self.histogram, self.evidence)
        return self.audition is not None and has_evidence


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
    late: frozenset[str] = frozenset()
    """Those of the rejected whose diffs came when the round no longer took them."""
    excluded: Mapping[str, Diff] = field(default_factory=dict)
    """Accepted, and then rejected for their size."""
    evaluation: MetricValues | None = None
    duration: float | None = None
    bytes_down: int = 0
    inspections: Mapping[str, Inspection] = field(default_factory=dict)
    sketches: str | None = None
    corrected: Mapping[str, str] = field(default_factory=dict)
    model: str = ""
    """The one that it made."""
    tests: SiteTests | None = None
    masking: Masking | None = None
    """With secure aggregation. The next two are then known only as these means."""
    train_loss: float | None = None
    client_accuracy: float | None = None
    shut_out: frozenset[str] = frozenset()
    """The clients that were revoked at some time while it took diffs."""
    cut_timeout: float | None = None
    """Its shortest timeout in that time, if an amendment had put that below the terms'."""
    is_resumed: bool = False
    """The coordinator started again during it, and its duration counts only from then."""

    @property
    def answered(self) -> Collection[str]:
        """The clients whose diffs count or, under masks, whose answers to the open stage do."""
        if not self.masking or self.masking.stage == "diff":
            return self.diffs
        return self.masking.files(self.masking.stage).keys() - self.rejections.keys()

    def awaits(self, name: str) -> bool:
        if self.stage != "training" or name in self.rejections or name not in self.picked:
            return False
        return self.masking.awaits(name, self.diffs) if self.masking else name not in self.diffs

    def was_missed_by(self, name: str) -> bool:
        """Whether it was picked, and sent nothing in time, usable or not."""
        is_rejected = name in self.rejections and name not in self.late
        return name in self.picked and name not in self.diffs and not is_rejected

    def local_change(self, name: str) -> str:
        """The file that turns the base model into the one that this client trained."""
        return self.corrected.get(name, self.diffs[name].file)


@dataclass(frozen=True)
class Variate:
    """The stored diff that stands for a client's control variate in SCAFFOLD."""

    file: str
    round: int
    epochs: int
    norm: float
    has_missed: bool = False
    """The client has since been picked, and no diff of its own counted."""


@dataclass(frozen=True)
class State:
    """A run as its events so far have left it."""

    charter: Charter
    model: str
    """The current global model."""
    server_state: Mapping[str, str] = field(default_factory=dict)
    """The files that the last closed round left for the next, such as an optimizer's moments."""
    variates: Mapping[str, Variate] = field(default_factory=dict)
    publications: tuple[events.Publication, ...] = ()
    """With sparse downloads: the latest ones, by which a client can catch up."""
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
    retraining: Retraining | None = None
    amendments: tuple[Amendment, ...] = ()
    amended_settings: Settings | None = None
    timeout_changes: tuple[tuple[float, Change], ...] = ()
    """Those since the deadlines last began again, each with its time."""
    revoked: frozenset[str] = frozenset()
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
        """As amended. The charter has those that the clients joined under."""
        return self.amended_settings or self.charter.settings

    @property
    def open_round(self) -> Round | None:
        return self.rounds[-1] if self.rounds and self.rounds[-1].stage != "done" else None

    @property
    def published(self) -> str | None:
        """With sparse downloads, once a round has closed: the model that clients train from."""
        return self.publications[-1].after if self.publications else None

    @property
    def rounds_done(self) -> int:
        return len(self.rounds) - (self.open_round is not None)

    @property
    def total_rounds(self) -> int:
        return self.stopped_after or self.settings.federation.rounds

    @property
    def has_all_rounds(self) -> bool:
        return self.rounds_done == self.total_rounds

    @property
    def phase(self) -> Phase:
        if self.failure:
            return "failed"
        if self.scores:
            return "done"
        return self.phase_reached

    @property
    def phase_reached(self) -> Phase:
        """How far an unfinished run has come, whether or not it has failed there."""
        if self.has_all_rounds:
            return "scoring"
        return "training" if self.rounds else "joining"

    @property
    def awaits_counts(self) -> bool:
        return self.charter.plan.needs_class_counts and not self.balanced_weights

    @property
    def training_weights(self) -> tuple[float, ...]:
        """The balanced weights, unless they were settled only for a private run's reports."""
        return self.balanced_weights if self.charter.plan.balances_classes else ()

    @property
    def latest_tests(self) -> SiteTests | None:
        return self.final_tests or (self.rounds[-1].tests if self.rounds else None)

    @property
    def open_tests(self) -> SiteTests | None:
        """`fedgant score` may make the result without them, and then they take no more answers."""
        tests = self.latest_tests
        return tests if tests and tests.is_open and not self.scores else None

    @property
    def open_bundle(self) -> Bundle | None:
        return self.retraining.open_bundle if self.retraining else None

    @property
    def bundle_rounds(self) -> int:
        """A private run's coalitions do not train. Their models are made of the solo ones."""
        return 0 if self.charter.plan.fold_models else self.charter.plan.rounds

    def plan_of(self, name: str) -> Plan:
        return self.charter.plan.narrowed(self.clients[name].choice)

    def tested_auditions(self) -> list[str]:
        """The clients that have auditioned, unless none has sent what a test set is made from."""
        names = sorted((n for n, c in self.clients.items() if c.has_auditioned), key=natural_order)
        return names if any(self.clients[name].evidence for name in names) else []

    def has_solos(self, name: str) -> bool:
        return len(self.clients[name].solos) == self.settings.scoring.folds

    def retrained_members(self) -> tuple[Member, ...]:
        """Those that retraining scores, or would score if its first bundle opened now."""
        if self.retraining and self.retraining.members:
            return self.retraining.members
        names = filter(self.has_solos, self.clients.keys() - self.duplicates().keys())
        return tuple(members_of(names, self.settings.scoring.owners))

    def retrained_clients(self) -> list[str]:
        return [name for member in self.retrained_members() for name in member.clients]

    def duplicates(self) -> dict[str, str]:
        """For each client with the very images of an earlier one of its owner, that one.

        Retraining leaves it out, or the owner's images would weigh double.
        """
        found = {}
        for owned in self.settings.scoring.owners.values():
            firsts: dict[str, str] = {}
            for name in sorted(
                filter(self.has_solos, self.clients.keys() & owned), key=natural_order
            ):
                fingerprint = self.clients[name].fingerprint
                if fingerprint and (first := firsts.setdefault(fingerprint, name)) != name:
                    found[name] = first
        return found

    def held_out_values(self) -> dict[int, float]:
        """The metric on the held-out images, by round, in a form that compares between rounds.

        With local layers, a site tests only once it has trained. The rounds before the last such
        newcomer are left out, or the first site to be picked would choose the model for all.
        """
        values: dict[int, float] = {}
        asked = frozenset[str]()
        for tests in (round_.tests for round_ in self.rounds):
            if tests and tests.comparable is not None:
                if self.settings.training.local_layers and not tests.asked <= asked:
                    values, asked = {}, asked | tests.asked
                values[tests.round] = tests.comparable
        return values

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

    def train_loss(self, round_: Round) -> float | None:
        if round_.masking:
            return round_.train_loss
        losses = {name: diff.epoch_losses for name, diff in round_.diffs.items()}
        return self._mean({name: each[-1] for name, each in losses.items() if each})

    def base_accuracies(self, round_: Round) -> dict[str, float]:
        """Of the model before a round, at each client that reported in it and had a whole one."""
        given = ((name, diff.base_accuracy) for name, diff in round_.diffs.items())
        found = {name: value for name, value in given if value is not None}
        if not self.settings.training.local_layers:
            return found
        earlier = self.rounds[: round_.number - 1]
        return {
            name: value for name, value in found.items() if any(name in r.diffs for r in earlier)
        }

    def client_accuracy(self, round_: Round) -> float | None:
        if round_.masking:
            return round_.client_accuracy
        return self._mean(self.base_accuracies(round_))

    def _mean(self, figures: Mapping[str, float]) -> float | None:
        """Averages a figure of each client, weighted by their images."""
        parts = [Mean.of(figure, self.clients[name].samples) for name, figure in figures.items()]
        return Mean.merge(*parts).value if parts else None

    def last_reports(self) -> dict[str, Round]:
        """For each client, the latest round that accepted a diff from it."""
        return {name: round_ for round_ in self.rounds for name in round_.diffs}


def best_round(values: Mapping[int, float]) -> int | None:
    """The round with the highest value. Among equals it is the latest, which has trained most."""
    return max(values, key=lambda number: (values[number], number), default=None)
