"""The second step of scoring: every client's `gant` and `share`, by arithmetic on the evidence.

It needs no model and no file, so `fedgant verify` repeats it on an export.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from pydantic import Field

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.documents.report import ClientResult, FreeRiderCheck, Notice
from fedgant.common.names import natural_order
from fedgant.server.free_riders.checks import check_coverage
from fedgant.server.logic.events import Record
from fedgant.server.logic.members import notes_on_owners
from fedgant.server.logic.state import State
from fedgant.server.scoring import cont, warnings
from fedgant.server.scoring.measurements import Findings, Logits
from fedgant.server.scoring.participation import ClientHistory, client_histories
from fedgant.server.scoring.payouts import Settlement, settle
from fedgant.server.scoring.shapley import Estimator
from fedgant.server.scoring.valuation import ByClass, Valuation
from fedgant.server.scoring.vote_shares import METRIC, value_by_votes, value_on_real_images
from fedgant.server.scoring.votes import accuracy

_ABOUT_THE_SHARES = (
    "short-auditions",
    "shares-evened",
    "shares-rough",
    "no-clear-gain",
    "differences-unclear",
)
"""Notes that would be untrue of a result with no shares."""


@dataclass(frozen=True)
class Scores:
    """What a scoring method gives: each client's result, the notes, and the checks' coverage."""

    clients: tuple[ClientResult, ...]
    """Their flags are codes so far. The report adds the words."""
    notes: tuple[Notice, ...] = ()
    free_rider_checks: tuple[FreeRiderCheck, ...] = ()
    value_metric: str | None = None
    """This and the rest are the report's fields of the same names."""
    value_together: float | None = None
    value_at_start: float | None = None
    class_values_together: list[float | None] | None = None
    class_cases: list[float] | None = None
    valuation: Valuation | None = None
    """Not in the report. It is what the shares were worked out from."""


class StatedValues(Record):
    """What the members are worth, in a record that withholds the evidence for it."""

    valuation: Valuation | None = None
    """None in a run without scores."""
    shares_on_test_data: dict[str, float] = Field(default_factory=dict)


class Entry(ClientResult, frozen=False):
    """A client's result while it is being filled in."""

    @classmethod
    def of(cls, history: ClientHistory) -> Self:
        return cls(
            name=history.name,
            samples=history.samples,
            rounds_picked=history.credit.picked,
            rounds_credited=history.credit.credited,
            rounds_faked=history.credit.faked,
            flag_codes=history.flags,
            evidence=history.evidence,
        )

    def result(self) -> ClientResult:
        return ClientResult(**vars(self))


def score_run(
    state: State,
    settings: ScoringSettings,
    logits: Logits | None,
    findings: Findings | None,
    estimator: Estimator,
    retrained: Valuation | None,
    method: int,
) -> Scores:
    """A whole run's scores. `logits` and `findings` are None if no client has auditioned.

    The shares are those of `retrained` if it is given, and otherwise those of the votes.
    `method` is 7 or later. Those differ only in their warnings and intervals.
    """
    notes = tuple(warnings.notes_on_rounds(state))
    if not settings.enabled:
        return Scores(unscored(state), notes)
    classes, seed = state.charter.plan.images.classes, state.settings.seed
    histories = client_histories(state, must_converge=method == 7)
    scores = score_clients(
        histories, logits, findings, settings, classes, seed, estimator, retrained
    )
    notes += tuple(notes_on_owners(state.clients, settings.owners))
    notes += tuple(warnings.notes_on_gains(state, histories))
    return replace(scores, notes=(*notes, *scores.notes), free_rider_checks=check_coverage(state))


def score_as_stated(state: State, settings: ScoringSettings, stated: StatedValues) -> Scores:
    """A run's scores from its members' values. Their credit and the terms apply as ever."""
    notes = tuple(warnings.notes_on_rounds(state))
    if not stated.valuation:
        return Scores(unscored(state), notes)
    histories = [
        replace(history, flags=warnings.not_on_auditions(history.flags))
        for history in client_histories(state)
    ]
    entries = {history.name: Entry.of(history) for history in histories}
    for name, share in stated.shares_on_test_data.items():
        entries[name].share_on_test_data = share
    scores = _scores_of(stated.valuation, _settled(stated.valuation, histories, settings), entries)
    notes += (*notes_on_owners(state.clients, settings.owners), *scores.notes)
    notes += (Notice.of("class-counts-hidden"),)
    return replace(scores, notes=notes, free_rider_checks=check_coverage(state))


def score_clients(
    histories: Sequence[ClientHistory],
    logits: Logits | None,
    findings: Findings | None,
    settings: ScoringSettings,
    classes: Sequence[str],
    seed: int,
    estimator: Estimator,
    retrained: Valuation | None = None,
) -> Scores:
    if retrained:
        histories = [replace(h, flags=warnings.not_on_auditions(h.flags)) for h in histories]
    entries = {history.name: Entry.of(history) for history in histories}
    valuation = retrained
    if logits and findings:
        auditioned = [history for history in histories if history.name in logits.clients]
        for history in auditioned:
            entry = entries[history.name]
            fill_in_gant(entry, history, logits, settings)
            own = logits.clients[history.name].audition
            entry.audition_accuracy = accuracy(own, logits.asked, logits.labels)
        if checked := value_on_real_images(auditioned, logits, settings, seed, estimator):
            for name, paid in _settled(checked, histories, settings).clients.items():
                entries[name].share_on_test_data = paid.share
        valuation = retrained or value_by_votes(
            auditioned, logits, findings, settings, classes, seed, estimator
        )
    if valuation is None:
        is_withheld = any(history.evidence == "none" for history in histories)
        cause = Notice.of("no-evidence") if is_withheld else Notice.of("no-auditions")
        valuation = Valuation(METRIC, notes=(cause,))
    return _scores_of(valuation, _settled(valuation, histories, settings), entries)


def unscored(state: State) -> tuple[ClientResult, ...]:
    """The clients of a run that has scoring off."""
    return tuple(
        ClientResult(
            name=name,
            samples=state.clients[name].samples,
            rounds_picked=sum(name in round_.picked for round_ in state.rounds),
        )
        for name in sorted(state.clients, key=natural_order)
    )


def fill_in_gant(
    entry: Entry, history: ClientHistory, logits: Logits, settings: ScoringSettings
) -> None:
    """Fills in the paper's score and its parts. It takes a client's count of each class."""
    own, labels = logits.clients[entry.name], logits.labels
    entry.class_accuracy_audition = cont.class_accuracy(own.audition, labels)
    if own.last_round is not None:
        entry.class_accuracy_last_round = cont.class_accuracy(own.last_round, labels)
    if not (histogram := history.histogram):
        return
    entry.class_coverage = cont.class_coverage(histogram)
    entry.class_fractions = cont.class_fractions(histogram)
    entry.gant_audition = cont.cont(histogram, entry.class_accuracy_audition)
    if entry.class_accuracy_last_round is not None:
        entry.gant_last_round = cont.cont(histogram, entry.class_accuracy_last_round)
    uses_audition = settings.local_model == "audition"
    entry.gant = entry.gant_audition if uses_audition else entry.gant_last_round


def _settled(
    valuation: Valuation, histories: Sequence[ClientHistory], settings: ScoringSettings
) -> Settlement:
    valued = {name for value in valuation.values for name in value.member.clients}
    # A client that was never picked has a participation of 1, though it may have done nothing.
    working = [h for h in histories if h.name in valued or h.credit.credited]
    participations = {history.name: history.credit.participation for history in working}
    return settle(valuation, {h.name: h.samples for h in working}, participations, settings)


def _scores_of(
    valuation: Valuation, settlement: Settlement, entries: Mapping[str, Entry]
) -> Scores:
    for value in valuation.values:
        for entry in (entries[name] for name in value.member.clients):
            entry.owner, entry.shapley = value.member.owner, value.shapley
            entry.value_alone, entry.value_without = value.alone, value.without
            entry.class_values_alone = _as_list(value.classes_alone)
            entry.class_values_without = _as_list(value.classes_without)
    for name, flags in valuation.flags.items():
        entries[name].flag_codes += flags
    for name, paid in settlement.clients.items():
        entry = entries[name]
        entry.share, entry.share_interval = paid.share, paid.share_interval
        entry.measured_share = paid.measured_share
        entry.payout, entry.payout_interval = paid.payout, paid.payout_interval
    notes = valuation.notes
    if valuation.values and not settlement.clients:
        notes = (Notice.of("no-shares"), *(n for n in notes if n.code not in _ABOUT_THE_SHARES))
    return Scores(
        tuple(entry.result() for entry in entries.values()),
        (*notes, *settlement.notes),
        value_metric=valuation.metric,
        value_together=valuation.together,
        value_at_start=valuation.at_start,
        class_values_together=_as_list(valuation.classes_together),
        class_cases=[*map(float, valuation.class_cases)] if valuation.class_cases else None,
        valuation=valuation,
    )


def _as_list(by_class: ByClass | None) -> list[float | None] | None:
    return None if by_class is None else list(by_class)
