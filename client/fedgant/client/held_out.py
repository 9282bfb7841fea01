"""Testing models on a client's held-out images. Only counts and sums come of it."""

from contextlib import suppress

import safetensors.torch
from torch import Tensor

from fedgant.client.connection import Connection
from fedgant.client.private_tests import PrivateTests
from fedgant.client.signatures import keep_acknowledgement
from fedgant.client.state_folder import StateFolder
from fedgant.client.validation import InvalidResponseError
from fedgant.common import logs
from fedgant.common.config.settings import AREAS
from fedgant.common.data.images import Images
from fedgant.common.documents.receipt import AUDITION_TEST, FINAL_TEST, Receipt, Tested
from fedgant.common.documents.statement import Subject
from fedgant.common.evaluation.gain import gain_interval
from fedgant.common.evaluation.sums import Sums
from fedgant.common.files import sha256, write_atomically
from fedgant.common.metrics import chosen_metric
from fedgant.common.privacy.noisy_counts import NoisyCounts
from fedgant.common.privacy.site_tests import value_of
from fedgant.common.tensors.state_dicts import encode
from fedgant.common.text import counted
from fedgant.proto import coordinator_pb2 as pb

_logger = logs.get_logger(__name__)


class HeldOut:
    """Turns a model's logits for the held-out images into sums, and sends those."""

    def __init__(
        self,
        images: Images,
        metric: str,
        shares_scores: bool,
        connection: Connection,
        folder: StateFolder,
        receipt: Receipt,
        private: PrivateTests | None = None,
    ) -> None:
        self._private = private
        self.images = images
        self._metric = metric
        self._shares_scores = shares_scores
        self._connection = connection
        self._folder = folder
        self._receipt = receipt
        self._fingerprint = images.fingerprint(receipt.run_id) if images else ""

    def keep_audition(self, logits: Tensor) -> None:
        """Keeps the audition model's answers at the site, to compare the final model's with."""
        content = encode({"logits": logits})
        write_atomically(self._folder.audition_logits, self._seal(content) + content, secret=True)

    def submit_audition(self, task: pb.Task) -> pb.Verdict | None:
        logits = self._audition_logits()
        return None if logits is None else self.submit(task, logits)

    def check_unasked(self, task: pb.Task) -> None:
        """Refuses a second model for one round, since each answer says more about the images."""
        if (before := self._receipt.tested.get(_key(task))) and before.model != task.model:
            raise InvalidResponseError("task", f"it asks for a second test in round {task.round}")

    def submit(self, task: pb.Task, logits: Tensor) -> pb.Verdict:
        key, labels, groups, gain = _key(task), self.images.y, self.images.groups, None
        sums = self._sums(task, logits) if len(labels) else None
        value = value_of(sums, self._metric) if sums else None
        model = f"Round {key}'s model" if key.isdecimal() else f"The {key} model"
        metric = chosen_metric(self._metric)
        shown, held = metric.format(value) or "not defined", counted(len(labels), "held-out image")
        _logger.info(f"{model}: {metric.label} is {shown} on this client's {held}.")
        if self._private:
            # No exact figure goes further than the log. The receipt may be shown to others.
            with_scores = self._shares_scores and (task.final or self._metric in AREAS)
            content = self._private.counts(task, logits, self.images, with_scores)
            sent = NoisyCounts.decode(content, logits.shape[1], labels.ndim == 2)
            value = value_of(sent, self._metric)
        else:
            assert sums
            content = sums.encode()
            if task.final and (alone := self._audition_logits()) is not None:
                gain = gain_interval(logits, alone, labels, groups, self._metric)
        self._receipt.tested.setdefault(key, Tested(model=task.model))
        self._folder.save_receipt(self._receipt)
        verdict = self._connection.submit_sums(task, content, gain or ())
        subject = Subject.of_test(self._receipt.name, task.round, task.final)
        keep_acknowledgement(self._receipt, verdict, subject, sha256(content))
        if verdict.outcome == pb.Verdict.ACCEPTED:
            self._receipt.tested[key].value = value
        self._folder.save_receipt(self._receipt)
        return verdict

    def _sums(self, task: pb.Task, logits: Tensor) -> Sums:
        sums = Sums.of(logits, self.images.y, self.images.groups)
        # Counts by score say the most about single images, so they go only where they are pooled.
        are_pooled = task.kind == pb.Task.EVALUATE and (task.final or self._metric in AREAS)
        return sums if are_pooled and self._shares_scores else sums.without_scores()

    def _audition_logits(self) -> Tensor | None:
        """None if they are lost or damaged, or are for other images."""
        with suppress(OSError):
            seal, _, content = self._folder.audition_logits.read_bytes().partition(b"\n")
            if seal + b"\n" == self._seal(content):
                return safetensors.torch.load(content)["logits"]
        return None

    def _seal(self, content: bytes) -> bytes:
        return f"{sha256(self._fingerprint.encode() + content)}\n".encode()


def _key(task: pb.Task) -> str:
    if task.kind == pb.Task.AUDITION:
        return AUDITION_TEST
    return FINAL_TEST if task.final else str(task.round)
