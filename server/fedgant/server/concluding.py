"""Scoring a run whose rounds are over, and writing the result. The coordinator's last job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.data.images import Images
from fedgant.common.devices import is_out_of_memory
from fedgant.common.errors import FedgantError, is_disk_full
from fedgant.common.inference import Classifier
from fedgant.server.logic.events import RunScored
from fedgant.server.logic.state import replay
from fedgant.server.presentation.presenting import present_or_warn
from fedgant.server.report.document import as_event
from fedgant.server.report.record import make_record
from fedgant.server.report.writing import write_model, write_results
from fedgant.server.scoring.examining import examine
from fedgant.server.scoring.submissions import collect_submissions
from fedgant.server.scoring.tracking import Show
from fedgant.server.storage.results_folder import ResultsFolder
from fedgant.server.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Scorer:
    run: RunFolder
    classifier: Classifier
    test: Images | None
    show: Show

    def score_into(
        self, target: ResultsFolder, scoring: ScoringSettings, official: bool
    ) -> RunScored:
        try:
            report = self._write(target, scoring, official)
        # The user's own model runs here, and may raise anything.
        except Exception as error:
            if isinstance(error, FedgantError) or is_disk_full(error):
                raise
            is_full = is_out_of_memory(error)
            cause = "the GPU is out of memory" if is_full else f"{type(error).__name__}: {error}"
            raise FedgantError(
                f"Scoring failed ({cause}). Nothing is lost, and this tries again: fedgant score "
                f"{self.run.path}{' --device cpu' if is_full else ''}"
            ) from None
        present_or_warn(target)
        return as_event(report, scoring)

    def _write(
        self, target: ResultsFolder, scoring: ScoringSettings, official: bool
    ) -> Mapping[str, Any]:
        charter, happenings = self.run.store.read()
        state, blobs = replay(charter, happenings), self.run.blobs
        # First, so that a failure in scoring still leaves the model to hand.
        write_model(target, blobs, state)
        examination = None
        if submissions := collect_submissions(state, blobs):
            initial, joint = (
                load_file(blobs.path(f)) for f in (charter.initial_model, state.model)
            )
            test = self.test if scoring.cross_check else None
            examination = examine(
                self.classifier,
                initial,
                joint,
                submissions,
                scoring,
                charter.plan.seed,
                test,
                self.show,
            )
        findings = examination.findings if examination else None
        record = make_record(charter, happenings, scoring, official, findings)
        return write_results(target, record, examination)
