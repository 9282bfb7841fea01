"""`privacy.show_class_counts: false`: from a whole result to the record that members may see.

Far more than the counts gives them away. An exact recall is a fraction of a count, the accuracy of
a model that gives one answer is that class's part, and an audition's logits lean to its own
classes. So members get no figure on a site's images, and no figure of a site by class.
docs/class-counts.md has the whole list.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedgant.common.documents.evaluation import Evaluation
from fedgant.common.documents.report import Notice
from fedgant.server.logic import events
from fedgant.server.logic.events import Event, StoredSums
from fedgant.server.logic.members import members_of
from fedgant.server.logic.state import State
from fedgant.server.report.record import RunRecord
from fedgant.server.report.standing import steady
from fedgant.server.scoring.score import Scores, StatedValues
from fedgant.server.scoring.valuation import MemberValue, Valuation

FEWEST_POOLED = 3
"""Of two members, each can take its own counts from the total."""

_KEPT = (
    *("method", "fedgant_version", "charter", "scoring", "official", "shared_sha256"),
    "added_fields",
)
"""The record's fields that members get as they are. A new one is withheld until it is here."""
_ON_TEST_DATA = "On data.test: "
_WARNING = (
    "The figures on the clients' images give a warning about this model, as when it seldom finds "
    "a class or is no better than one answer. Its words would show class counts, so only the "
    "coordinator has them. Ask about it, and test the model on your own images before you use it."
)
_NOT_POOLED = (
    "The figures on the clients' held-out images are left out, since with fewer than three members "
    "they would show each one's class counts. The coordinator has them, and each client's own log "
    "has its result."
)


def members_record(whole: RunRecord, scores: Scores) -> RunRecord:
    """`scores` are those of the whole record."""
    state = whole.state
    changes: dict[str, object] = {
        "events": tuple(_events(whole.events)),
        "findings": None,
        "generated": {},
        "evaluation": whole.evaluation and _evaluation(whole.evaluation, state),
        "stated": _stated(scores, state.charter.plan.images.classes),
    }
    # A copy would keep the whole record's cached state.
    return RunRecord.model_validate({name: getattr(whole, name) for name in _KEPT} | changes)


def _events(history: Sequence[Event]) -> Iterator[Event]:
    closings = (event for event in history if isinstance(event, events.EvaluationClosed))
    values = sorted({event.comparable for event in closings if event.comparable is not None})
    # The kept round depends only on their order.
    ranks: dict[float | None, float] = {value: float(rank) for rank, value in enumerate(values)}
    for event in history:
        changes: dict[str, object] = {}
        match event:
            case events.HistogramReceived():
                changes = {"counts": ()}
            case events.SummaryReceived():
                changes = {"histogram": ()}
            case events.SamplesReceived():
                changes = {"class_groups": ()}
            case events.DiffAccepted():
                unmeasured = {"epoch_losses": (), "base_accuracy": None}
                changes = {"diff": event.diff.model_copy(update=unmeasured)}
            case events.RoundClosed():
                changes = {"train_loss": None, "client_accuracy": None}
            case events.SumsReceived() if event.sums:
                # The hash of a few small counts could be found by trying them all.
                changes = {"sums": StoredSums(file="", value=None)}
            case events.EvaluationClosed():
                changes = {"value": None, "comparable": ranks.get(event.comparable)}
        yield event.model_copy(update=changes)


def _evaluation(figures: Evaluation, state: State) -> Evaluation:
    testers = (name for name, site in figures.sites.items() if site.joint and site.joint.images)
    is_pooled = len(members_of(testers, state.settings.scoring.owners)) >= FEWEST_POOLED
    if is_pooled or (figures.test and not figures.pooled):
        return figures.model_copy(update={"sites": {}})
    warnings = [text for text in figures.warnings if text.startswith(_ON_TEST_DATA)]
    if len(warnings) < len(figures.warnings):
        warnings.insert(0, _WARNING)
    return Evaluation(
        metric=figures.metric,
        round=figures.round,
        test=figures.test,
        warnings=tuple(warnings),
        notes=(_NOT_POOLED,) if figures.pooled else figures.notes,
    )


def _stated(scores: Scores, classes: Sequence[str]) -> StatedValues:
    if not (valuation := scores.valuation):
        return StatedValues()
    notes = [_rounded(note) for note in valuation.notes if not _is_by_class(note, classes)]
    if len(notes) < len(valuation.notes):
        notes.append(Notice.of("some-classes-thin"))
    flags = {}
    for client in scores.clients:
        # The losses decide those on an audition.
        on_audition = (flag for flag in client.flag_codes if flag.code.startswith("audition-"))
        if own := (*on_audition, *valuation.flags.get(client.name, ())):
            flags[client.name] = tuple(map(_rounded, own))
    return StatedValues(
        valuation=Valuation(
            valuation.metric,
            [*map(_in_brief, valuation.values)],
            together=_whole_percent(valuation.together),
            notes=tuple(notes),
            flags=flags,
        ),
        shares_on_test_data={
            client.name: client.share_on_test_data
            for client in scores.clients
            if client.share_on_test_data is not None
        },
    )


def _in_brief(value: MemberValue) -> MemberValue:
    """The share stays exact, since it is paid by."""
    return replace(
        value,
        shapley=_three_digits(value.shapley),
        alone=_whole_percent(value.alone),
        without=_whole_percent(value.without),
        classes_alone=None,
        classes_without=None,
    )


def _is_by_class(notice: Notice, classes: Sequence[str]) -> bool:
    tables = (value for value in notice.parameters.values() if isinstance(value, dict))
    return "classes" in notice.parameters or any(
        not table.keys().isdisjoint(classes) for table in tables
    )


def _rounded(notice: Notice) -> Notice:
    figures = {k: _three_digits(v) for k, v in notice.parameters.items() if isinstance(v, float)}
    return notice.model_copy(update={"parameters": notice.parameters | figures})


def _whole_percent(value: float | None) -> float | None:
    return None if value is None else round(steady(value), 2)


def _three_digits(value: float) -> float:
    return float(f"{steady(value):.3g}")
