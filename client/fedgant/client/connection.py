"""The coordinator's calls, as plain methods that survive outages, and the heartbeat."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import grpc

from fedgant.client.activity import Meter
from fedgant.client.amendments import Amendments
from fedgant.client.retries import Retrier, SupersededError
from fedgant.client.sent_log import SentLog
from fedgant.client.state_folder import Outgoing
from fedgant.client.transfers import Transfers
from fedgant.client.validation import InvalidResponseError, read_plan
from fedgant.common import logs
from fedgant.common.documents.spending import Spending
from fedgant.common.errors import FedgantError
from fedgant.common.expiry import Expiry
from fedgant.common.limits import MAX_RECEIPT_BYTES, MAX_REPORT_BYTES
from fedgant.common.plan import Choice, Plan
from fedgant.common.wire import chunks
from fedgant.common.wire.channel import Destination
from fedgant.common.wire.network import HEARTBEAT_SECONDS, SILENCE_SECONDS
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub

_logger = logs.get_logger(__name__)

_CALL_SECONDS = 2 * SILENCE_SECONDS
"""For calls that move little data. Join may wait out another client's silence."""
_LEAVE_SECONDS = 10.0
_CALLS_AT_ONCE = 8


@dataclass(frozen=True)
class Offer:
    """What a coordinator says of its run before a client joins."""

    plan: Plan
    terms: str
    is_late: bool
    """The auditions are closed, so none will be asked for."""
    metric: str = ""
    """Empty if the coordinator's release takes no tests on held-out images."""
    takes_fewer_samples: bool = False
    statement: str = ""
    """Its signed statement on the terms. Empty if its release signs nothing."""
    rounds: int = 0
    """As amended. 0 from a release without amendments."""


class SharedChannel:
    """One channel for all the clients of a process, since gRPC has a thread for each.

    Heartbeats aside, only a few call at once. Hundreds would queue at the coordinator, and on a
    slow disk their calls would time out before it had stored the events of those ahead.
    """

    def __init__(self, coordinator: Destination) -> None:
        self.channel = coordinator.dial()
        self.turn = threading.Semaphore(_CALLS_AT_ONCE)


class Connection:
    """A client's calls to the coordinator, each retried through outages."""

    def __init__(
        self,
        coordinator: Destination,
        wait: float,
        log: SentLog,
        shared: SharedChannel | None = None,
    ) -> None:
        """A `shared` channel is left for its owner to close."""
        self._is_shared = shared is not None
        shared = shared or SharedChannel(coordinator)
        self._channel = grpc.intercept_channel(coordinator.with_token(shared.channel), log)
        self.log, self._turn = log, shared.turn
        self._stub = CoordinatorStub(self._channel)
        self._pull = chunks.pull_model_call(self._channel)
        self._retrier = Retrier(coordinator, wait, shared.turn)
        self._transfers = Transfers(self._channel, self._retrier, self._get_uploads)
        self._plan_seconds = min(wait, _CALL_SECONDS)
        self._heartbeat: grpc.Future[pb.NextTaskResponse] | None = None
        self._invite = coordinator.invite
        self._expiry: Expiry | None = None
        self.ticket = secrets.token_hex(16)

    def close(self) -> None:
        self._retrier.close()
        if not self._is_shared:
            self._channel.close()
        elif self._heartbeat:
            self._heartbeat.cancel()
        # An error here would hide the one that the client is ending with.
        with contextlib.suppress(FedgantError, OSError):
            self.log.count_routine()

    def get_plan(self) -> Offer:
        request = pb.GetPlanRequest()
        response = self._retrier.call(lambda: self._stub.GetPlan(request, self._plan_seconds))
        plan = read_plan(response.plan_json)
        facts = response.auditions_closed, response.metric, response.takes_fewer_samples
        return Offer(plan, response.terms_json, *facts, response.statement, response.rounds)

    def refuse_terms(self, name: str | None, setting: str) -> None:
        """Tells the coordinator why this client will not come. It tries only once."""
        request = pb.RefuseTermsRequest(name=name or "", setting=setting)
        with contextlib.suppress(grpc.RpcError):
            self._stub.RefuseTerms(request, _LEAVE_SECONDS)

    def join(
        self,
        run_id: str,
        name: str | None,
        own_data: pb.JoinRequest.OwnData | None,
        only_if_seated: bool = False,
        evaluates: bool = False,
        choice: Choice | None = None,
        max_rounds: int = 0,
    ) -> pb.JoinResponse:
        request = pb.JoinRequest(
            run_id=run_id,
            ticket=self.ticket,
            name=name or "",
            own_data=own_data,
            only_if_seated=only_if_seated,
            evaluates=evaluates,
            max_rounds=max_rounds,
            **(choice.model_dump() if choice else {}),
        )
        seat = self._retrier.call(lambda: self._stub.Join(request, _CALL_SECONDS))
        self._transfers.note_seat(seat)
        return seat

    def next_task(
        self, known: pb.Task, amendments_known: int = 0, activity: pb.Activity | None = None
    ) -> pb.NextTaskResponse:
        request = pb.NextTaskRequest(
            ticket=self.ticket,
            known=known,
            amendments_known=amendments_known,
            can_resend=True,
            activity=activity,
        )
        timeout = HEARTBEAT_SECONDS + _CALL_SECONDS

        def attempt() -> pb.NextTaskResponse:
            # A thread that waits in gRPC wakes five times a second. In a worker with hundreds of
            # clients, that would keep taking the interpreter from the one that trains.
            is_answered = threading.Event()
            self._heartbeat = call = self._stub.NextTask.future(request, timeout)
            call.add_done_callback(lambda _: is_answered.set())
            is_answered.wait()
            if call.cancelled():
                raise FedgantError("The connection is closed.")
            return call.result()

        return self._retrier.call(attempt, in_turn=False)

    def note_expiry(self, seconds: int) -> None:
        """Says when the invite expires: at first, as that draws near, and after a renewal."""
        expiry = Expiry.from_unix(seconds) if seconds else None
        if not self._invite or expiry == self._expiry:
            return
        self._expiry, name = expiry, self._invite.name
        if expiry and expiry.stage != "far":
            _logger.warning(f"Warning: {expiry.with_cost(name)}")
        else:
            _logger.info(expiry.describe(name) if expiry else "The invite no longer expires.")

    def pull_model(
        self,
        model: str,
        compressed: bool,
        without_frozen: bool,
        limit: int,
        target: Path,
        needs_hash: bool = True,
    ) -> str:
        """Downloads a model, and returns the hash of the file.

        One that a receipt will name `needs_hash`. For any other, a CRC-32 is enough to find damage.
        """
        request = pb.PullModelRequest(
            ticket=self.ticket, model=model, compressed=compressed, without_frozen=without_frozen
        )
        known = "" if compressed or without_frozen else model
        return self._transfers.download(self._pull, request, limit, target, known, needs_hash)

    def pull_correction(self, task: pb.Task, limit: int, target: Path) -> None:
        request = pb.PullModelRequest(ticket=self.ticket, model=task.model, correction=task.round)
        self._transfers.download(self._pull, request, limit, target)

    def pull_changes(self, model: str, held: str, limit: int, target: Path) -> None:
        request = pb.PullModelRequest(ticket=self.ticket, model=model, changes_since=held)
        self._transfers.download(self._pull, request, limit, target)

    def pull_report(self, target: Path) -> bytes:
        request = pb.PullReportRequest(ticket=self.ticket)
        self._transfers.download(self._stub.PullReport, request, MAX_REPORT_BYTES, target)
        return target.read_bytes()

    def pull_statements(self) -> list[str]:
        def attempt() -> list[str]:
            lines, size = list[str](), 0
            try:
                for part in self._stub.PullStatements(pb.PullStatementsRequest(ticket=self.ticket)):
                    if (size := size + part.ByteSize()) > MAX_RECEIPT_BYTES:
                        raise InvalidResponseError("statements", "no receipt holds so many")
                    lines += part.statements
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    raise InvalidResponseError("answer", "it has ceased to sign") from None
                raise
            return lines

        return self._retrier.call(attempt)

    def push_diff(self, run_id: str, task: pb.Task, outgoing: Outgoing) -> pb.Verdict:
        header = pb.PushDiffRequest.Header(
            ticket=self.ticket,
            run_id=run_id,
            round=task.round,
            base_model=task.model,
            epoch_losses=outgoing.epoch_losses,
            base_accuracy=outgoing.base_accuracy,
        )
        return self._transfers.upload(header, outgoing, bool(task.masking_stage))

    def get_masking(self, task: pb.Task) -> pb.GetMaskingResponse:
        request = pb.GetMaskingRequest(
            ticket=self.ticket, round=task.round, stage=task.masking_stage
        )
        return self._retrier.call(lambda: self._stub.GetMasking(request, _CALL_SECONDS))

    def submit_masking(self, task: pb.Task, answer: pb.MaskingAnswer) -> pb.Verdict:
        request = self._masking_request(task, answer)
        return self._retrier.call(lambda: self._stub.SubmitMasking(request, _CALL_SECONDS)).verdict

    def refuse_masking(self, task: pb.Task) -> None:
        """Tells the coordinator not to wait for this client. It tries only once."""
        request = self._masking_request(task, pb.MaskingAnswer(sits_out="refused"))
        with contextlib.suppress(grpc.RpcError):
            self._stub.SubmitMasking(request, _LEAVE_SECONDS)

    def _masking_request(self, task: pb.Task, answer: pb.MaskingAnswer) -> pb.SubmitMaskingRequest:
        return pb.SubmitMaskingRequest(
            ticket=self.ticket, round=task.round, stage=task.masking_stage, answer=answer
        )

    def resend(self, digest: str, content: BinaryIO) -> pb.Verdict:
        """Sends a file that the coordinator has asked for. An empty one says that there is none."""
        header = pb.ResendFileRequest.Header(ticket=self.ticket, sha256=digest)
        # Read once, since the client may write its next diff or model over the file meanwhile.
        return self._transfers.upload(header, content.read())

    def declare_spending(self, spending: Spending) -> pb.Verdict:
        request = pb.DeclareSpendingRequest(ticket=self.ticket, **spending.model_dump())
        call = self._stub.DeclareSpending
        return self._retrier.call(lambda: call(request, _CALL_SECONDS)).verdict

    def submit_histogram(self, counts: Sequence[int]) -> pb.Verdict:
        request = pb.SubmitHistogramRequest(ticket=self.ticket, counts=counts)
        return self._retrier.call(
            lambda: self._stub.SubmitHistogram(request, _CALL_SECONDS)
        ).verdict

    def submit_samples(self, content: bytes, class_groups: Sequence[int] = ()) -> pb.Verdict:
        header = pb.SubmitSamplesRequest.Header(ticket=self.ticket, class_groups=class_groups)
        return self._transfers.upload(header, content)

    def submit_summary(self, content: bytes) -> pb.Verdict:
        header = pb.SubmitSummaryRequest.Header(ticket=self.ticket)
        return self._transfers.upload(header, content)

    def submit_sums(self, task: pb.Task, content: bytes, gain: Sequence[float]) -> pb.Verdict:
        header = pb.SubmitSumsRequest.Header(
            ticket=self.ticket, round=task.round, final=task.final, gain_interval=gain
        )
        return self._transfers.upload(header, content)

    def submit_retraining(self, task: pb.Task, outgoing: Outgoing) -> pb.Verdict:
        header = pb.SubmitRetrainingRequest.Header(ticket=self.ticket, task=task)
        return self._transfers.upload(header, outgoing)

    def _get_uploads(self) -> pb.GetUploadsResponse:
        return self._stub.GetUploads(pb.GetUploadsRequest(ticket=self.ticket), _CALL_SECONDS)

    def leave(self) -> None:
        """Tells the coordinator that this client is leaving. It gives up after a short wait."""
        # The coordinator may stop once it hears this, and that is no outage.
        self._retrier.close()
        with self._turn:
            self._leave()

    def _leave(self) -> None:
        request, deadline = pb.LeaveRequest(ticket=self.ticket), time.monotonic() + _LEAVE_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            try:
                self._stub.Leave(request, left, wait_for_ready=True)
                return
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    return
                time.sleep(0.2)


class TaskFeed:
    """The client's current task, kept fresh by a thread whose calls are also the heartbeat."""

    def __init__(self, connection: Connection, amendments: Amendments) -> None:
        self._connection = connection
        self.amendments = amendments
        self._task = self._begun = pb.Task()
        self.meter: Meter | None = None
        """Once it is set, each heartbeat has its figures."""
        self.is_unscored = False
        self.on_wanted: Callable[[str], None] = lambda _: None
        """Is given the hash of a file that the coordinator asks for, at each heartbeat."""
        self._error: Exception | None = None
        self._changed = threading.Condition()
        threading.Thread(
            target=logs.in_this_context(self._follow), name="heartbeat", daemon=True
        ).start()

    def next_after(self, finished: pb.Task) -> pb.Task:
        with self._changed:
            self._changed.wait_for(lambda: self._error or self._task != finished)
            if self._error:
                raise self._error
            if self.meter:
                self.meter.progress = None
            self._begun = self._task
            return self._begun

    def stays(self, task: pb.Task, seconds: float) -> bool:
        """Waits up to `seconds` for the task to change, and returns whether it stayed the same."""
        with self._changed:
            return not self._changed.wait_for(lambda: self._error or self._task != task, seconds)

    def check_current(self, task: pb.Task) -> None:
        if self._error:
            raise self._error
        if self._task != task:
            raise SupersededError

    def _follow(self) -> None:
        while not self._error:
            try:
                activity = self.meter.activity(self._begun == self._task) if self.meter else None
                heard = len(self.amendments.heard)
                response = self._connection.next_task(self._task, heard, activity)
                self.amendments.hear(response.amendments)
                self._connection.note_expiry(response.invite_expires)
                self.is_unscored, self._task = response.unscored, response.task
                if response.wanted:
                    self.on_wanted(response.wanted)
            except Exception as error:
                self._error = error
            with self._changed:
                self._changed.notify_all()
