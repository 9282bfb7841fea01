"""The coordinator's calls, as plain methods that survive outages."""

import io
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import grpc

from fedgant.client.distrust import DistrustError, read_plan
from fedgant.client.retrying import Retrier
from fedgant.client.state_folder import Outgoing
from fedgant.common import chunks
from fedgant.common.dialling import Destination
from fedgant.common.limits import MAX_REPORT_BYTES
from fedgant.common.network import HEARTBEAT_SECONDS, SILENCE_SECONDS
from fedgant.common.plan import Plan
from fedgant.common.receipt import sha256
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub

_CALL_SECONDS = 2 * SILENCE_SECONDS
"""For calls that move little data. Join may wait out another client's silence."""
_LEAVE_SECONDS = 10.0


class Connection:
    def __init__(self, coordinator: Destination, wait: float, say: Callable[[str], None]) -> None:
        self._channel = coordinator.open_channel()
        self._stub = CoordinatorStub(self._channel)
        self._retrier = Retrier(coordinator, wait, say)
        self._plan_seconds = min(wait, _CALL_SECONDS)
        self.ticket = secrets.token_hex(16)

    def close(self) -> None:
        self._retrier.close()
        self._channel.close()

    def get_plan(self) -> tuple[Plan, str]:
        """The plan, and the terms as text."""
        request = pb.GetPlanRequest()
        response = self._retrier.call(lambda: self._stub.GetPlan(request, self._plan_seconds))
        return read_plan(response.plan_json), response.terms_json

    def join(
        self,
        run_id: str,
        name: str | None,
        own_data: pb.JoinRequest.OwnData | None,
        only_if_seated: bool = False,
    ) -> pb.JoinResponse:
        request = pb.JoinRequest(
            run_id=run_id,
            ticket=self.ticket,
            name=name or "",
            own_data=own_data,
            only_if_seated=only_if_seated,
        )
        return self._retrier.call(lambda: self._stub.Join(request, _CALL_SECONDS))

    def next_task(self, known: pb.Task) -> pb.Task:
        request = pb.NextTaskRequest(ticket=self.ticket, known=known)
        timeout = HEARTBEAT_SECONDS + _CALL_SECONDS
        return self._retrier.call(lambda: self._stub.NextTask(request, timeout)).task

    def pull_model(self, digest: str, limit: int) -> bytes:
        request = pb.PullModelRequest(ticket=self.ticket, model=digest)

        def attempt() -> bytes:
            content = _download("model", self._stub.PullModel(request), limit)
            if sha256(content) != digest:
                raise chunks.DamagedTransferError("does not match its hash")
            return content

        return self._retrier.call(attempt)

    def pull_report(self) -> bytes:
        request = pb.PullReportRequest(ticket=self.ticket)
        return self._retrier.call(
            lambda: _download("report", self._stub.PullReport(request), MAX_REPORT_BYTES)
        )

    def push_diff(self, run_id: str, task: pb.Task, outgoing: Outgoing) -> pb.Verdict:
        header = pb.PushDiffRequest.Header(
            ticket=self.ticket,
            run_id=run_id,
            round=task.round,
            base_model=task.model,
            size=len(outgoing.diff),
            epoch_losses=outgoing.epoch_losses,
            base_accuracy=outgoing.base_accuracy,
        )

        def parts() -> Iterator[pb.PushDiffRequest]:
            yield pb.PushDiffRequest(header=header)
            yield from (
                pb.PushDiffRequest(chunk=c) for c in chunks.split(io.BytesIO(outgoing.diff))
            )

        return self._retrier.call(lambda: self._stub.PushDiff(parts())).verdict

    def submit_histogram(self, counts: Sequence[int]) -> pb.Verdict:
        request = pb.SubmitHistogramRequest(ticket=self.ticket, counts=counts)
        return self._retrier.call(
            lambda: self._stub.SubmitHistogram(request, _CALL_SECONDS)
        ).verdict

    def submit_samples(self, content: bytes) -> pb.Verdict:
        header = pb.SubmitSamplesRequest.Header(ticket=self.ticket, size=len(content))

        def parts() -> Iterator[pb.SubmitSamplesRequest]:
            yield pb.SubmitSamplesRequest(header=header)
            yield from (pb.SubmitSamplesRequest(chunk=c) for c in chunks.split(io.BytesIO(content)))

        return self._retrier.call(lambda: self._stub.SubmitSamples(parts())).verdict

    def submit_summary(self, content: bytes) -> pb.Verdict:
        header = pb.SubmitSummaryRequest.Header(ticket=self.ticket, size=len(content))

        def parts() -> Iterator[pb.SubmitSummaryRequest]:
            yield pb.SubmitSummaryRequest(header=header)
            yield from (pb.SubmitSummaryRequest(chunk=c) for c in chunks.split(io.BytesIO(content)))

        return self._retrier.call(lambda: self._stub.SubmitSummary(parts())).verdict

    def leave(self) -> None:
        """A courtesy, which is worth only a short wait."""
        # The coordinator may stop once it hears this, and that is no outage.
        self._retrier.close()
        request, deadline = pb.LeaveRequest(ticket=self.ticket), time.monotonic() + _LEAVE_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            try:
                self._stub.Leave(request, left, wait_for_ready=True)
                return
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    return
                time.sleep(0.2)


def _download(
    subject: str, parts: Iterable[pb.PullModelResponse | pb.PullReportResponse], limit: int
) -> bytes:
    content = io.BytesIO()
    for part in parts:
        content.write(chunks.verified(part.chunk))
        if content.tell() > limit:
            hint = "; if the run has its own model, check --model" if subject == "model" else ""
            raise DistrustError(subject, f"it is larger than the {limit:,} bytes expected{hint}")
    return content.getvalue()
