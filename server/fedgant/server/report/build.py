"""From a record and its scores to the report, and to the brief form of it that the status shows."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date, timedelta

from fedgant.common.documents.report import ClientResult, ImageFormat, Notice, Report, encode_report
from fedgant.common.documents.status import Contribution
from fedgant.common.files import sha256
from fedgant.server.free_riders.checks import uncredited_rounds
from fedgant.server.logic.events import RoundClosed, RunScored
from fedgant.server.logic.outliers import oversized
from fedgant.server.logic.state import State
from fedgant.server.logic.status import round_status
from fedgant.server.logic.terms import public_settings
from fedgant.server.report.reasons import reason_wordings
from fedgant.server.report.record import METHOD_WITH_VALUES, RunRecord
from fedgant.server.report.sentences import advice_on, sentence
from fedgant.server.scoring.measurements import Logits
from fedgant.server.scoring.participation import capped_rounds, client_histories
from fedgant.server.scoring.score import Scores


def build_report(
    record: RunRecord, logits: Logits | None, scores: Scores, files: Mapping[str, str]
) -> Report:
    """Builds the report of a result from its record and scores.

    `files` has the hash of the model and of each file of evidence, by its name.
    """
    state, plan = record.state, record.charter.plan
    settings = record.charter.settings.model_copy(update={"scoring": record.scoring})
    if record.method >= METHOD_WITH_VALUES:
        scores = _naming_rounds(state, scores)
    notes = scores.notes if record.official else (Notice.of("unofficial"), *scores.notes)
    flags = (flag for client in scores.clients for flag in client.flag_codes)
    report = Report(
        run_id=plan.run_id,
        fedgant_version=record.fedgant_version,
        date=_date(record),
        official=record.official,
        model_sha256=record.model_sha256,
        terms_sha256=sha256(record.charter.terms.encode()),
        settings=public_settings(settings, only_stored=True),
        amendments=state.amendments,
        images=ImageFormat(**plan.images.model_dump()),
        rounds=tuple(round_status(state, round_) for round_ in state.rounds),
        clients=tuple(
            client.model_copy(
                update={
                    "flags": tuple(map(sentence, client.flag_codes)),
                    "privacy": state.clients[client.name].spending,
                }
            )
            for client in scores.clients
        ),
        value_metric=scores.value_metric,
        value_together=scores.value_together,
        value_at_start=scores.value_at_start,
        class_values_together=scores.class_values_together,
        class_cases=scores.class_cases,
        test_set_sizes=tuple(logits.sizes(logits.labels)) if logits else None,
        near_copies=record.findings.near_copies if record.findings else None,
        notes=tuple(map(sentence, notes)),
        note_codes=notes,
        advice=tuple(words[-1] for words in advice_on([*notes, *flags])),
        free_rider_checks=scores.free_rider_checks,
        class_weights=state.training_weights or plan.given_class_weights or None,
        evaluation=record.evaluation,
        files=dict(files),
    )
    if not (record.method >= METHOD_WITH_VALUES and record.scoring.enabled):
        return report
    reasons = zip(report.clients, reason_wordings(report, record.scoring), strict=True)
    clients = tuple(client.model_copy(update={"reason": words[-1]}) for client, words in reasons)
    return report.model_copy(update={"clients": clients})


def _date(record: RunRecord) -> str:
    closings = (event.at for event in record.events if isinstance(event, RoundClosed))
    return (date(1970, 1, 1) + timedelta(seconds=max(closings, default=0))).isoformat()


def _naming_rounds(state: State, scores: Scores) -> Scores:
    """Adds which rounds each client, flag and note means. Older results only count them."""
    capped = capped_rounds(state)
    earned = {history.name: history.credit for history in client_histories(state)}
    large = {round_.number: oversized(state, round_) for round_ in state.rounds}

    def naming(notice: Notice, in_rounds: object) -> Notice:
        added = {} if in_rounds is None else {"in_rounds": in_rounds}
        return notice.model_copy(update={"parameters": notice.parameters | added})

    def client(entry: ClientResult) -> ClientResult:
        if entry.rounds_credited is None:
            return entry
        lost, part = uncredited_rounds(state, entry.name), earned[entry.name].participation
        meant = {
            "rounds-not-credited": {kind: list(numbers) for kind, numbers in lost.items()},
            "weight-capped": list(capped[entry.name]),
        }
        flags = tuple(naming(flag, meant.get(flag.code)) for flag in entry.flag_codes)
        return entry.model_copy(
            update={"participation": part, "uncredited_rounds": lost, "flag_codes": flags}
        )

    def note(notice: Notice) -> Notice:
        if notice.code != "large-diffs-kept":
            return notice
        return naming(notice, [n for n in large if notice.parameters["client"] in large[n]])

    return replace(
        scores, clients=tuple(map(client, scores.clients)), notes=tuple(map(note, scores.notes))
    )


def scored_event(report: Report, is_scored: bool) -> RunScored:
    """Makes the event that stores a report in brief. With scoring off, it has no contributions."""
    contributions = (
        Contribution(**client.model_dump(include={*Contribution.model_fields}, exclude_none=True))
        for client in (report.clients if is_scored else ())
    )
    digest = sha256(encode_report(report))
    warnings = report.evaluation.warnings if report.evaluation else ()
    return RunScored(
        contributions=tuple(contributions),
        notes=report.notes,
        report_sha256=digest,
        warnings=warnings,
    )
