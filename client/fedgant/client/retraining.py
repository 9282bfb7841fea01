"""A client's part in scoring by retraining: its solo models, its coalitions' diffs, and reports."""

import time
from collections.abc import Iterable
from functools import partial

from fedgant.client.connection import Connection, Offer, TaskFeed
from fedgant.client.privacy_record import RunBudget
from fedgant.client.private_tests import PrivateTests
from fedgant.client.pulling import Puller
from fedgant.client.shared_model import SharedModel, explaining_failure
from fedgant.client.signatures import keep_acknowledgement
from fedgant.client.state_folder import DamagedDiffError, Outgoing, StateFolder
from fedgant.client.training.folds import FoldTrainer
from fedgant.client.training.local_layers import LocalLayers
from fedgant.client.training.trainer import Trainer
from fedgant.client.validation import InvalidResponseError
from fedgant.common import logs
from fedgant.common.config.settings import scored_metric
from fedgant.common.documents.receipt import FoldReports, Receipt
from fedgant.common.documents.statement import Subject
from fedgant.common.evaluation.fold_reports import FoldReport
from fedgant.common.seeds import derive_seed
from fedgant.common.tensors.bundles import bundled, capacity, model_in, names_in
from fedgant.common.tensors.compression import compress
from fedgant.common.tensors.layout import Layout
from fedgant.common.tensors.state_dicts import (
    Tensors,
    load_weights,
    parameter_names,
    stream,
    weights_of,
    without,
)
from fedgant.common.text import counted, format_duration
from fedgant.proto import coordinator_pb2 as pb

_logger = logs.get_logger(__name__)


class Retrainer:
    """Carries out the SOLO, RETRAIN and TEST tasks."""

    def __init__(
        self,
        offer: Offer,
        receipt: Receipt,
        connection: Connection,
        feed: TaskFeed,
        puller: Puller,
        trainer: Trainer,
        folds: FoldTrainer,
        shared: SharedModel,
        folder: StateFolder,
        budget: RunBudget | None = None,
    ) -> None:
        self._plan, self._metric = offer.plan, scored_metric(offer.metric)
        self._receipt = receipt
        self._connection = connection
        self._feed = feed
        self._puller = puller
        self._model = trainer.model
        self._folds = folds
        self._local, self._layers = trainer.local, LocalLayers(trainer, folder.path, receipt.name)
        self._shared = shared
        self._folder = folder
        self._budget = budget
        self._capacity = capacity(without(weights_of(self._model), shared.frozen))
        self._holds_start = False

    def carry_out(self, task: pb.Task) -> pb.Verdict:
        if len(task.slots) > self._capacity:
            raise InvalidResponseError("task", f"it has more than {self._capacity} models")
        if task.kind == pb.Task.TEST:
            new = FoldReports(bundle_sha256=task.model)
            if self._receipt.fold_reports.setdefault(task.bundle, new).bundle_sha256 != task.model:
                raise InvalidResponseError("task", f"it has two bundles numbered {task.bundle}")
        try:
            unsent = None if self._budget else self._folder.find_unsent(self._receipt.name, task)
            verdict = self._send(task, unsent or self._make_once(task))
        except DamagedDiffError as damage:
            _logger.warning(f"{retraining_title(task)}: {damage}, so this client makes it again.")
            verdict = self._send(task, self._make_once(task))
        if task.kind == pb.Task.TEST and verdict.outcome in (verdict.ACCEPTED, verdict.DUPLICATE):
            self._receipt.fold_reports[task.bundle].is_taken = True
        self._folder.save_receipt(self._receipt)
        self._folder.drop_unsent()
        return verdict

    def _send(self, task: pb.Task, outgoing: Outgoing) -> pb.Verdict:
        # Saved first, so that the result can hold no solo model or report that the receipt lacks.
        if task.kind != pb.Task.RETRAIN:
            if task.kind == pb.Task.SOLO:
                sent = self._receipt.solos.setdefault(task.fold, [])
            else:
                sent = self._receipt.fold_reports[task.bundle].sent
            if outgoing.sha256 not in sent:
                sent.append(outgoing.sha256)
            self._folder.save_receipt(self._receipt)
        verdict = self._connection.submit_retraining(task, outgoing)
        step = pb.Task.Kind.Name(task.kind), task.fold, task.bundle, task.round
        subject = Subject.of_retraining(self._receipt.name, *step)
        keep_acknowledgement(self._receipt, verdict, subject, outgoing.sha256)
        return verdict

    def _make_once(self, task: pb.Task) -> Outgoing:
        if self._budget and task.kind == pb.Task.SOLO:
            return self._budget.diff(task, self._folder, lambda: self._make(task))
        return self._make(task)

    def _make(self, task: pb.Task) -> Outgoing:
        began, is_solo = time.monotonic(), task.kind == pb.Task.SOLO
        self._load_frozen(task)
        layout = (
            self._puller.base(task.model)
            if is_solo
            else self._puller.bundle(task.model, task.slots)
        )

        def work() -> Outgoing:
            with explaining_failure("Retraining"):
                content = self._answer(task, layout)
            return self._folder.hold_unsent(self._receipt.name, task, content, [], 0)

        outgoing = self._shared.in_turn(work)
        models = counted(len(task.slots) or 1, "model")
        took = format_duration(time.monotonic() - began)
        _logger.info(f"{retraining_title(task)}: {models} in {took}")
        return outgoing

    def _load_frozen(self, task: pb.Task) -> None:
        """Gives the model the frozen tensors that the rounds trained with, whatever it holds.

        A restart leaves it with none, and the final test with exact ones in place of rounded ones.
        """
        shared, level = self._shared, self._plan.compression.model
        if shared.frozen and not (shared.holds_frozen and (level == "none" or self._holds_start)):
            layout = self._puller.pull(task.start or task.model, level)
            shared.in_turn(lambda: load_weights(self._model, self._puller.read(layout)))
            shared.holds_frozen = True
        # The final test may yet follow a solo model.
        self._holds_start = bool(task.start)

    def _answer(self, task: pb.Task, layout: Layout) -> Iterable[bytes | memoryview]:
        def before_step() -> None:
            self._feed.check_current(task)

        # A later bundle may have the same file, and have given this client other slots.
        before_step()
        pulled, parameters = self._puller.read(layout), parameter_names(self._model)
        level, fold = self._plan.compression.diffs, task.fold
        if task.kind == pb.Task.SOLO:
            diff = self._folds.solo(fold, self._in_own_dtypes(pulled), before_step)
            return stream(compress(without(diff, self._local), parameters, level))
        models = [self._in_own_dtypes(model_in(pulled, slot)) for slot in task.slots]
        if task.kind == pb.Task.RETRAIN:
            own = self._layers.in_coalitions(task, models)
            diffs = self._folds.train(fold, task.round, own, before_step)
            self._layers.keep_coalitions(task, own, diffs)
            shared = (without(diff, self._local) for diff in diffs)
            sent = bundled(dict(zip(task.slots, shared, strict=True)))
            return stream(compress(sent, names_in(task.slots, parameters), level))
        labels, groups = self._folds.test_set(fold)
        if self._budget:
            run = partial(self._folds.logits, fold, models, before_step)
            return [PrivateTests(self._plan, self._budget).report(task, labels, run)]
        seed = derive_seed(self._plan.seed, "blocks", self._receipt.name, fold)
        logits = self._folds.logits(fold, models, before_step)
        return [FoldReport.of(logits, labels, groups, self._metric, seed).encode()]

    def _in_own_dtypes(self, pulled: Tensors) -> Tensors:
        """Compressed weights arrive as float32, and a diff must have the model's dtypes."""
        own = weights_of(self._model)
        return {name: tensor.to(own[name].dtype) for name, tensor in pulled.items()}


def retraining_title(task: pb.Task) -> str:
    if task.kind == pb.Task.RETRAIN:
        return f"Round {task.round} of the retraining in fold {task.fold + 1}"
    return (
        f"{'Training alone' if task.kind == pb.Task.SOLO else 'The test'} in fold {task.fold + 1}"
    )
