"""A result's record: the run's charter and events less all secrets, and how it was scored."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import get_args, get_origin

from pydantic import BaseModel, Field, ValidationError

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.documents.amendment import Amendment
from fedgant.common.documents.evaluation import Evaluation
from fedgant.common.documents.report import Report
from fedgant.common.errors import FedgantError
from fedgant.server.logic import events
from fedgant.server.logic.events import AmendingEvent, Event, Record
from fedgant.server.logic.state import Charter, State
from fedgant.server.logic.terms import public_settings, terms_of
from fedgant.server.logic.transitions import replay
from fedgant.server.scoring.bundle_reports import Generated, Reports, value_members
from fedgant.server.scoring.measurements import Findings, Logits
from fedgant.server.scoring.methods import CURRENT_METHOD, METHODS
from fedgant.server.scoring.score import Scores, StatedValues, score_as_stated

_FIRST_FIELDS = {
    "": "run_id fedgant_version official model_sha256 terms_sha256 settings images rounds clients "
    "test_set_sizes near_copies notes files",
    "images.": "classes shape mean std augment",
    "rounds.": "round state picked reported rejected accuracy loss train_loss client_accuracy "
    "duration bytes_up bytes_down",
    "rounds.rejected.": "name reason",
    "clients.": "name samples share share_interval payout shapley rounds_picked rounds_credited "
    "rounds_faked audition_accuracy share_on_test_data gant gant_audition gant_last_round "
    "class_coverage class_fractions class_accuracy_audition class_accuracy_last_round flags",
}
"""What every report with a record has. It never grows, since a record lists the later fields."""
_UNRECORDED = events.TermsRefused, events.RunScored, events.ResultsCollected, events.RunFinished
"""Who refused to take part is no business of the clients, and the rest follow the scoring."""
_METHOD_WITH_HEAD_START, _METHOD_WITH_CODES = 4, 5
_METHOD_WITH_SHARED_COUNTS, _CAME_WITH_SHARED_COUNTS = 6, "class_weights"
METHOD_WITH_VALUES, _CAME_WITH_VALUES = 7, "value_metric"
_CAME_WITH_REASONS = "clients.payout_interval clients.reason clients.uncredited_rounds date"
_CAME_WITH_CODES = """
    note_codes note_codes.code note_codes.parameters
    clients.flag_codes clients.flag_codes.code clients.flag_codes.parameters
    free_rider_checks free_rider_checks.check free_rider_checks.checked free_rider_checks.skipped
    free_rider_checks.skipped.reason free_rider_checks.skipped.diffs
    free_rider_checks.skipped.clients
"""


class RunRecord(Record):
    """The content of evidence/record.json. The report follows from it and the other evidence."""

    method: int
    fedgant_version: str
    charter: Charter
    events: tuple[Event, ...]
    scoring: ScoringSettings
    """As used for this result. The charter has those that the clients joined under."""
    official: bool
    findings: Findings | None
    evaluation: Evaluation | None = None
    """The model's figures. The sums behind them are not for other clients to see."""
    generated: Generated = Field(default_factory=dict)
    """What the sites' reports on retrained models are audited by."""
    shared_sha256: str | None = None
    """With local layers: that of the final model without them."""
    stated: StatedValues | None = None
    """Only in the members' record of a run that hides class counts, which has no other evidence."""
    added_fields: tuple[str, ...] = ()
    """Those that its report has beyond the first ones, as in `clients.flag_codes`.

    A `*` stands for any key of a mapping.
    """

    @cached_property
    def state(self) -> State:
        return replay(self.charter, self.events)

    @property
    def model_sha256(self) -> str:
        """That of the result's model.safetensors."""
        has_local_layers = self.charter.settings.training.local_layers
        return (self.shared_sha256 or "") if has_local_layers else self.state.final_model

    def score(self, logits: Logits | None, reports: Reports) -> Scores:
        """Scores the run by the method whose number this record holds."""
        method = METHODS[self.method]
        state, scoring = self.state, self.scoring
        if self.stated:
            return score_as_stated(state, scoring, self.stated)
        retrained = value_members(state, reports, self.generated) if scoring.retrains else None
        return method.score(
            state, scoring, logits, self.findings, method.estimator, retrained, self.method
        )

    def later_fields(self) -> set[str]:
        """The fields that reports have gained since this one was made."""
        return {*_added_fields()} - {*self.added_fields}

    def version_problems(self) -> Iterator[str]:
        """Names what no release with this method has written, such as a warning left out."""
        where, fields = f"evidence/record.json is of method {self.method}", {*self.added_fields}
        if self.method < _METHOD_WITH_CODES:
            if fields:
                yield f"{where}, and claims fields that came later"
        elif lacking := sorted({*_CAME_WITH_CODES.split()} - fields):
            yield f"{where}, and claims to be older than {lacking[0]}"
        if self.state.amendments and not _amendment_fields() <= fields:
            yield "evidence/record.json has amendments, and claims to be older than those"
        lacks_head_start = self.findings and self.findings.head_start is None
        if self.method >= _METHOD_WITH_HEAD_START and lacks_head_start:
            yield f"{where}, and lacks findings.head_start"
        if self.method < _METHOD_WITH_SHARED_COUNTS:
            if _CAME_WITH_SHARED_COUNTS in fields:
                yield f"{where}, and claims fields that came later"
        elif self.findings and not self.findings.shared:
            yield f"{where}, and lacks findings.shared"
        if self.method < METHOD_WITH_VALUES:
            if _CAME_WITH_VALUES in fields:
                yield f"{where}, and claims the field {_CAME_WITH_VALUES}, which came later"
        elif lacking := sorted({_CAME_WITH_VALUES, *_CAME_WITH_REASONS.split()} - fields):
            yield f"{where}, and claims to be older than {lacking[-1]}"


def make_record(
    charter: Charter,
    history: Sequence[Event],
    scoring: ScoringSettings,
    official: bool,
    findings: Findings | None,
    evaluation: Evaluation | None = None,
    generated: Generated | None = None,
    shared_sha256: str | None = None,
) -> RunRecord:
    is_amended = any(isinstance(event, AmendingEvent) for event in history)
    return RunRecord(
        method=CURRENT_METHOD,
        fedgant_version=version("fedgant"),
        charter=public_charter(charter),
        events=tuple(public_events(history)),
        # With every key given, as it will be once it is read back.
        scoring=ScoringSettings.model_validate(scoring.model_dump()),
        official=official,
        findings=findings,
        evaluation=evaluation,
        generated=generated or {},
        shared_sha256=shared_sha256,
        # Without those, a release that knows no amendments can still read this record.
        added_fields=tuple(
            f for f in _added_fields() if is_amended or f not in _amendment_fields()
        ),
    )


def read_record(path: Path) -> RunRecord:
    try:
        record = RunRecord.model_validate_json(path.read_bytes())
    except ValidationError:
        record = None
    if not record or record.method not in METHODS or {*record.added_fields} - {*_added_fields()}:
        raise FedgantError(f"{path} is damaged, or from a newer fedgant. Try an upgrade.")
    return record


def _added_fields() -> tuple[str, ...]:
    first = {prefix + name for prefix, names in _FIRST_FIELDS.items() for name in names.split()}
    return tuple(field for field in _fields_in(Report, "") if field not in first)


def _amendment_fields() -> set[str]:
    return {"amendments", *_fields_in(Amendment, "amendments.")}


def _fields_in(annotation: object, prefix: str) -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _fields_in(field.annotation, f"{prefix}{name}.")
    for inner in get_args(annotation):
        yield from _fields_in(inner, f"{prefix}*." if get_origin(annotation) is dict else prefix)


def pays_alike(one: ScoringSettings, other: ScoringSettings) -> bool:
    """Whether both give the same payouts. They may differ in the cross-check, which moves none."""
    return one.model_copy(update={"cross_check": other.cross_check}) == other


def public_charter(charter: Charter) -> Charter:
    settings = charter.settings.model_validate(public_settings(charter.settings))
    return charter.model_copy(
        update={"settings": settings, "sites": (), "terms": terms_of(charter)}
    )


def public_events(history: Sequence[Event]) -> Iterator[Event]:
    """The events up to the scoring, without tickets.

    A data fingerprint becomes the name of its first holder, which still shows who shares it.
    """
    holders: dict[str, str] = {}
    for event in history:
        if isinstance(event, events.ClientJoined):
            holder = event.fingerprint and holders.setdefault(event.fingerprint, event.name)
            yield event.model_copy(update={"ticket_hash": "", "fingerprint": holder})
        elif not isinstance(event, _UNRECORDED):
            yield event
