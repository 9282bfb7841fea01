"""Answering a coordinator whose copy of a file is damaged."""

import io
import threading
from contextlib import suppress

from fedgant.client import consent
from fedgant.client.connection import Connection
from fedgant.client.evidence import KeptSummary, encode_samples
from fedgant.client.options import ClientOptions
from fedgant.client.state_folder import StateFolder
from fedgant.client.training.trainer import Trainer
from fedgant.common import logs
from fedgant.common.documents.receipt import Receipt
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import sha256
from fedgant.common.plan import Plan
from fedgant.proto import coordinator_pb2 as pb

_logger = logs.get_logger(__name__)


class Resender:
    """Sends a file again on a thread of its own, since the client may be training or pulling.

    It sends only what has the wanted hash, so the coordinator gets nothing that it did not have.
    """

    def __init__(
        self,
        plan: Plan,
        options: ClientOptions,
        connection: Connection,
        folder: StateFolder,
        trainer: Trainer,
        receipt: Receipt,
        summary: KeptSummary | None,
    ) -> None:
        self._plan = plan
        self._options = options
        self._connection = connection
        self._folder = folder
        self._trainer = trainer
        self._receipt = receipt
        self._summary = summary
        self._thread: threading.Thread | None = None
        self._send_here = logs.in_this_context(self._send)
        self._wanted = ""

    def ask(self, digest: str) -> None:
        if not (self._thread and self._thread.is_alive()):
            self._wanted = digest
            self._thread = threading.Thread(target=self._send_here, name="resend", daemon=True)
            self._thread.start()

    def _send(self) -> None:
        # The heartbeat meets any lasting error too, and reports it.
        with suppress(FedgantError, OSError):
            is_masked = self._plan.privacy.secure_aggregation
            file = self._folder.find_copy(self._wanted, with_round_diff=not is_masked)
            with file.open("rb") if file else io.BytesIO(self._evidence(self._wanted)) as content:
                verdict = self._connection.resend(self._wanted, content)
            if verdict.outcome == pb.Verdict.ACCEPTED:
                _logger.info("The coordinator had a damaged file, and has this client's copy.")

    def _evidence(self, digest: str) -> bytes:
        """The sample batch or summary that was sent, if it has this hash. Otherwise no bytes."""
        plan, data = self._plan, self._trainer.data
        if digest != self._receipt.evidence_sha256:
            return b""
        with suppress(InputError, OSError):
            consent.check_sharing(plan, self._options, len(data))
            if self._summary:
                content = self._summary.read()
            else:
                samples = self._trainer.samples_to_send()
                content = encode_samples(samples) if samples else b""
            if sha256(content) == digest:
                return content
        return b""
