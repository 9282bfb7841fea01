"""A client that has joined, doing its tasks until it has the results."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from fedgant.client import signatures
from fedgant.client.collecting import PulledReport
from fedgant.client.compressing import DiffCompressor
from fedgant.client.connection import Connection, Offer, TaskFeed
from fedgant.client.evidence import KeptSummary, class_groups, encode_samples
from fedgant.client.held_out import HeldOut
from fedgant.client.masking.masker import Masker
from fedgant.client.privacy_record import RunBudget
from fedgant.client.pulling import Puller
from fedgant.client.retraining import Retrainer, retraining_title
from fedgant.client.retries import SupersededError
from fedgant.client.shared_model import SharedModel, explaining_failure
from fedgant.client.state_folder import DamagedDiffError, Outgoing, StateFolder
from fedgant.client.training.folds import FoldTrainer
from fedgant.client.training.local_layers import LocalLayers
from fedgant.client.training.trainer import Trained, Trainer
from fedgant.client.validation import check_task, may_train
from fedgant.common import logs
from fedgant.common.documents.evaluation import Evaluation
from fedgant.common.documents.receipt import Receipt
from fedgant.common.documents.statement import Subject, sha256_of_figures
from fedgant.common.errors import FedgantError
from fedgant.common.files import sha256
from fedgant.common.metrics import chosen_metric
from fedgant.common.tensors.layout import Layout
from fedgant.common.tensors.state_dicts import Tensors, parameter_names, stream, without
from fedgant.common.text import money
from fedgant.proto import coordinator_pb2 as pb

_logger = logs.get_logger(__name__)

_IDLE_SECONDS = 10.0


class RunFailedError(FedgantError):
    """The coordinator has given the run up."""


class Participant:
    """Carries out one client's tasks: its audition, rounds and tests, and collecting results."""

    def __init__(
        self,
        offer: Offer,
        receipt: Receipt,
        summary: KeptSummary | None,
        connection: Connection,
        feed: TaskFeed,
        trainer: Trainer,
        shared: SharedModel,
        folder: StateFolder,
        held_out: HeldOut | None = None,
        budget: RunBudget | None = None,
        masker: Masker | None = None,
    ) -> None:
        """Sets the client up. `summary` is its private summary, if that is still needed."""
        self._plan = offer.plan
        self._is_late = offer.is_late
        self._knows_it_is_unscored = False
        self._name = receipt.name
        self._receipt = receipt
        self._summary = summary
        self._connection = connection
        self._feed = feed
        self._trainer = trainer
        self._shared = shared
        self._folder = folder
        self._held_out = held_out
        self._budget = budget
        self._masker = masker
        self._puller = Puller(offer.plan, connection, folder, trainer.model, shared, trainer.local)
        self._layers = LocalLayers(trainer, folder.path, receipt.name)
        parameters = parameter_names(trainer.model)
        self._compressor = DiffCompressor(offer.plan, folder.path, receipt.name, parameters)
        self._retrainer = None
        if offer.plan.retraining_folds:
            folds = FoldTrainer(trainer, held_out.images if held_out else None)
            self._retrainer = Retrainer(
                offer,
                receipt,
                connection,
                feed,
                self._puller,
                trainer,
                folds,
                shared,
                folder,
                budget,
            )

    def work(self) -> None:
        task = pb.Task()
        while (task := self._next_task(task)).kind != pb.Task.COLLECT:
            if task.kind == pb.Task.ABANDON:
                self._connection.leave()
                raise RunFailedError(f"The run has failed. {task.reason}")
            check_task(task, self._plan, self._is_late, bool(self._held_out), self._trainer.rounds)
            if self._masker:
                self._masker.check(task)
            self._say_if_unscored()
            if task.round and task.kind != pb.Task.RETRAIN:
                logs.current().round = task.round
            if task.kind == pb.Task.TRAIN and task.reason:
                _logger.info(
                    f"Round {task.round - 1}: the diff does not count, because {task.reason}."
                )
            try:
                self._carry_out(task)
            except SupersededError:
                _logger.info(f"{_title(task)} closed before this client had finished.")
            is_idle = task.kind == pb.Task.WAIT and not (self._masker and self._masker.needs_diff)
            if is_idle and self._feed.stays(task, _IDLE_SECONDS):
                self._folder.free_space()
        if self._masker:
            self._masker.forget_secrets()
        self._collect(task)

    def _next_task(self, finished: pb.Task) -> pb.Task:
        """Waits for it, and notes the amendments that have come with it or before."""
        try:
            task = self._feed.next_after(finished)
        finally:
            amendments, kept = self._feed.amendments, self._receipt.amendments or []
            self._trainer.rounds = amendments.rounds
            # What it was told before a restart stays, even if the coordinator has dropped it.
            self._receipt.amendments = kept + list(amendments.heard[len(kept) :])
            if is_amended := len(self._receipt.amendments) > len(kept):
                self._folder.save_receipt(self._receipt)
        if is_amended or task.kind == pb.Task.ABANDON:
            signatures.catch_up(self._receipt, self._connection)
            self._folder.save_receipt(self._receipt)
        return task

    def _carry_out(self, task: pb.Task) -> None:
        match task.kind:
            case pb.Task.COUNT:
                self._submit_counts()
                _logger.info("Waiting for the class weights, which need every client's counts.")
            case pb.Task.AUDITION:
                self._submit_counts()
                self._submit_samples()
                self._train_and_push(task)
            case pb.Task.TRAIN if self._masker:
                self._set_class_weights(task)
                self._receipt.sent.setdefault(task.round, [])
                self._masker.carry_out(
                    task, partial(self._diff_for, task), partial(self._send, task)
                )
            case pb.Task.TRAIN:
                self._train_and_push(task)
            case pb.Task.EVALUATE:
                self._evaluate(task)
            case pb.Task.SOLO | pb.Task.RETRAIN | pb.Task.TEST:
                assert self._retrainer
                self._set_class_weights(task)
                self._is_accepted(_title(task), self._retrainer.carry_out(task))

    def _say_if_unscored(self) -> None:
        if self._feed.is_unscored and not self._knows_it_is_unscored:
            self._knows_it_is_unscored = True
            own = "solo models" if self._retrainer else "audition"
            _logger.warning(
                f"This client gets no score and no payout, since the run lacks its {own} and "
                "takes none any more. It still trains, and gets the final model."
            )

    def _submit_counts(self) -> None:
        if self._summary:
            content = self._summary.read()
            verdict = self._connection.submit_summary(content)
            self._keep(verdict, "evidence", sha256(content))
            if self._is_accepted("The summary", verdict):
                self._receipt.evidence_sha256 = sha256(content)
        elif self._plan.evidence in ("samples", "none"):
            data, classes = self._trainer.data, len(self._plan.images.classes)
            histogram = self._budget.class_counts(data) if self._budget else data.histogram(classes)
            verdict = self._connection.submit_histogram(histogram)
            self._keep(verdict, "class-counts", sha256_of_figures(histogram))
            if self._is_accepted("The histogram", verdict):
                self._receipt.histogram = histogram
        self._folder.save_receipt(self._receipt)

    def _submit_samples(self) -> None:
        if self._plan.evidence == "samples" and (samples := self._trainer.samples_to_send()):
            content = encode_samples(samples)
            groups = class_groups(samples, len(self._plan.images.classes))
            verdict = self._connection.submit_samples(content, groups)
            self._keep(verdict, "evidence", digest := sha256(content))
            if self._is_accepted("The sample batch", verdict):
                self._receipt.evidence_sha256 = digest
            self._folder.save_receipt(self._receipt)

    def _keep(self, verdict: pb.Verdict, kind: str, sent: str) -> None:
        signatures.keep_acknowledgement(self._receipt, verdict, Subject(kind, self._name), sent)

    def _evaluate(self, task: pb.Task) -> None:
        held_out = self._held_out
        assert held_out
        held_out.check_unasked(task)
        self._set_class_weights(task)
        # The frozen tensors that this client holds are rounded too, and the final test is exact.
        is_whole = task.final and self._plan.compression.model != "none"
        layout = (
            self._puller.pull(task.model, "none") if is_whole else self._puller.base(task.model)
        )

        def run_model() -> Tensor:
            self._feed.check_current(task)
            model = self._puller.read(layout)
            with explaining_failure("Testing the model"):
                model = self._layers.to_use(task, model, lambda: self._feed.check_current(task))
                logits = self._trainer.logits(held_out.images, model)
            self._shared.holds_frozen = True
            return logits

        self._is_accepted(_title(task), held_out.submit(task, self._shared.in_turn(run_model)))
        if task.final and not self._retrainer:
            _logger.info("Waiting for the results.")

    def _set_class_weights(self, task: pb.Task) -> None:
        if may_train(task, self._plan):
            self._trainer.class_weights = (
                tuple(task.class_weights) or self._plan.given_class_weights
            )
            self._receipt.class_weights = list(task.class_weights) or None

    def _train_and_push(self, task: pb.Task) -> None:
        self._set_class_weights(task)
        self._receipt.sent.setdefault(task.round, [])
        outgoing = self._diff_for(task)
        # Before the diff, with which the auditions may close.
        if self._held_out and task.kind == pb.Task.AUDITION:
            verdict = self._held_out.submit_audition(task)
            if verdict:
                self._is_accepted("The test of the audition", verdict)
        self._send(task, outgoing, partial(self._pull_and_train, task))

    def _diff_for(self, task: pb.Task) -> Outgoing:
        if self._budget or not (outgoing := self._folder.find_unsent(self._name, task)):
            return self._pull_and_train(task)
        if task.masking_stage != "diff":
            _logger.info(f"{_title(task)}: sending the diff from before the restart.")
        return outgoing

    def _send(self, task: pb.Task, outgoing: Outgoing, make_again: Callable[[], Outgoing]) -> None:
        try:
            verdict = self._push(task, outgoing)
        except DamagedDiffError as damage:
            trains = not (self._budget or task.masking_stage)
            _logger.warning(f"{_title(task)}: {damage}{', so this client trains again' * trains}.")
            outgoing = make_again()
            verdict = self._push(task, outgoing)
        subject = Subject.of_diff(self._name, task.round)
        taken = signatures.keep_acknowledgement(self._receipt, verdict, subject, outgoing.sha256)
        if taken and taken in self._receipt.sent[task.round]:
            self._receipt.diffs_sha256[task.round] = taken
        self._folder.save_receipt(self._receipt)
        if self._is_accepted(f"{_title(task)}: the diff", verdict):
            _logger.info(f"{_title(task)}: the coordinator has the diff.")
        # A masked round may ask again, and takes no other diff. The masker drops it.
        if not task.masking_stage:
            self._folder.drop_unsent()
        if self._retrainer:
            return
        if task.kind == pb.Task.AUDITION:
            _logger.info("Waiting for round 1, which starts when every client has auditioned.")
        elif task.round == self._feed.amendments.rounds and not self._held_out:
            _logger.info("Waiting for the results.")

    def _push(self, task: pb.Task, outgoing: Outgoing) -> pb.Verdict:
        # Saved first, so that the coordinator can hold no diff that the receipt lacks.
        if outgoing.sha256 not in (sent := self._receipt.sent[task.round]):
            sent.append(outgoing.sha256)
            self._folder.save_receipt(self._receipt)
        return self._connection.push_diff(self._plan.run_id, task, outgoing)

    def _pull_and_train(self, task: pb.Task) -> Outgoing:
        def train() -> Outgoing:
            layout = self._puller.base(task.model, needs_hash=False)
            correction = self._puller.correction(task)
            return self._shared.in_turn(lambda: self._make_diff(task, layout, correction))

        return self._budget.diff(task, self._folder, train) if self._budget else train()

    def _make_diff(self, task: pb.Task, layout: Layout, correction: Tensors | None) -> Outgoing:
        base = self._puller.read(layout)
        if self._masker and task.kind == pb.Task.TRAIN:
            self._masker.begin(task, base)
        trained = self._train(task, base, correction)
        self._shared.holds_frozen = True
        diff = stream(self._compressor.compress(task, trained.diff))
        losses, accuracy = trained.epoch_losses, trained.base_accuracy
        return self._folder.hold_unsent(self._name, task, diff, losses, accuracy)

    def _train(self, task: pb.Task, base: Tensors, correction: Tensors | None) -> Trained:
        def before_step() -> None:
            self._feed.check_current(task)

        with explaining_failure("Training"):
            if task.kind == pb.Task.TRAIN:
                own = self._layers.to_train(task, base, before_step)
                trained = self._trainer.train_round(task.round, own, before_step, correction)
                return self._layers.keep(task, trained)
            trained = self._trainer.audition(base, before_step, task.max_epochs)
            logits = self._trainer.logits(self._held_out.images) if self._held_out else None
        if self._held_out and logits is not None:
            self._held_out.keep_audition(logits)
        return trained

    def _is_accepted(self, subject: str, verdict: pb.Verdict) -> bool:
        if verdict.outcome in (pb.Verdict.ACCEPTED, pb.Verdict.DUPLICATE):
            return True
        _logger.info(f"{subject} does not count, because {verdict.reason}.")
        return False

    def _collect(self, task: pb.Task) -> None:
        pull = partial(self._connection.pull_report, self._folder.pulled_report)
        report = self._shared.report.get(pull)
        if signature := self._signature_of(report):
            self._folder.save_signature(signature)
        parts, layout = report.parts, self._puller.pull(task.model, "none")
        own, currency, evaluation = parts.entry_of(self._name), parts.currency, parts.evaluation
        self._receipt.model_sha256 = self._save_results(task, self._puller.read(layout), report)
        self._receipt.report_sha256 = report.sha256
        self._folder.save_receipt(self._receipt)
        self._compressor.discard_residuals()
        for line in _about_the_model(evaluation, self._name) if evaluation else ():
            _logger.info(line)
        if own.share is not None:
            ends = " to ".join(f"{end:.1%}" for end in own.share_interval)
            if span := money(*own.payout_interval, currency=currency) or ends:
                _logger.info(f"The range of {own.name} is {span}.")
            payout = f", which pays {money(own.payout, currency=currency)}" if own.payout else ""
            _logger.info(f"The share of {own.name} is {own.share:.1%}{payout}.")
        if own.reason:
            _logger.info(own.reason)
        if own.gant is not None:
            _logger.info(f"Its GANT score is {own.gant:.3f}.")
        for line in (*own.flags, *parts.notes):
            _logger.info(line)
        model = "This site's own model" if self._trainer.local else "The final model"
        _logger.info(f"{model}, the report and the receipt are in {self._folder.path}")

    def _signature_of(self, report: PulledReport) -> str | None:
        lines = signatures.catch_up(self._receipt, self._connection)
        try:
            return signatures.report_signature(self._receipt, lines, report.sha256)
        except signatures.UnprovenError:
            self._folder.save_receipt(self._receipt)
            raise

    def _save_results(self, task: pb.Task, model: Tensors, report: PulledReport) -> str:
        """Returns the hash that the run's own model.safetensors must have."""
        if not self._trainer.local:
            self._folder.save_results(report)
            return task.model
        check_task(task, self._plan, self._is_late)
        self._set_class_weights(task)
        with explaining_failure("Fitting the local layers"):
            own = self._shared.in_turn(lambda: self._layers.to_use(task, model, lambda: None))
        digest = sha256(stream(without(model, self._trainer.local)))
        self._folder.save_results(report, stream(own))
        return digest


def _about_the_model(evaluation: Evaluation, name: str) -> Iterator[str]:
    yield from (f"Warning: {warning}" for warning in evaluation.warnings)
    site = evaluation.sites.get(name)
    if site and site.gain is not None:
        metric = chosen_metric(evaluation.metric)
        ends = " to ".join(map(metric.format_gain, site.gain_interval or ()))
        yield (
            f"On this client's held-out images, the joint model's {metric.label} differs from its "
            f"own model's by {metric.format_gain(site.gain)}{' points' * metric.is_percent}"
            f"{ends and f' (95% interval {ends})'}."
        )


def _title(task: pb.Task) -> str:
    if task.kind in (pb.Task.SOLO, pb.Task.RETRAIN, pb.Task.TEST):
        return retraining_title(task)
    if task.kind == pb.Task.EVALUATE:
        return "The test of the final model" if task.final else f"The test of round {task.round}"
    return "The audition" if task.kind == pb.Task.AUDITION else f"Round {task.round}"
