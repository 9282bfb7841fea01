"""From a record and its scores to the report, and to the brief form of it that the status shows."""

from collections.abc import Mapping

from fedgant.common.documents.report import ImageFormat, Notice, Report, encode_report
from fedgant.common.documents.status import Contribution
from fedgant.common.files import sha256
from fedgant.server.logic.events import RunScored
from fedgant.server.logic.status import round_status
from fedgant.server.logic.terms import public_settings
from fedgant.server.report.record import RunRecord
from fedgant.server.report.sentences import sentence
from fedgant.server.scoring.measurements import Logits
from fedgant.server.scoring.score import Scores


def build_report(
    record: RunRecord, logits: Logits | None, scores: Scores, files: Mapping[str, str]
) -> Report:
    """Builds the report of a result from its record and scores.

    `files` has the hash of the model and of each file of evidence, by its name.
    """
    state, plan = record.state, record.charter.plan
    settings = state.settings.model_copy(update={"scoring": record.scoring})
    notes = scores.notes if record.official else (Notice.of("unofficial"), *scores.notes)
    return Report(
        run_id=plan.run_id,
        fedgant_version=record.fedgant_version,
        official=record.official,
        model_sha256=state.final_model,
        terms_sha256=sha256(record.charter.terms.encode()),
        settings=public_settings(settings, only_stored=True),
        images=ImageFormat(**plan.images.model_dump()),
        rounds=tuple(round_status(state, round_) for round_ in state.rounds),
        clients=tuple(
            client.model_copy(update={"flags": tuple(map(sentence, client.flag_codes))})
            for client in scores.clients
        ),
        test_set_sizes=tuple(logits.sizes(logits.labels)) if logits else None,
        near_copies=record.findings.near_copies if record.findings else None,
        notes=tuple(map(sentence, notes)),
        note_codes=notes,
        free_rider_checks=scores.free_rider_checks,
        class_weights=state.balanced_weights or plan.given_class_weights or None,
        evaluation=record.evaluation,
        files=dict(files),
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
