"""The coordinator's gRPC handlers, from messages to calls. The gate turns errors into codes."""

import dataclasses
import itertools
import re
from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeAlias

from fedgant.common.documents.amendment import Amendment
from fedgant.common.documents.spending import Spending
from fedgant.common.documents.statement import Subject
from fedgant.common.errors import InputError
from fedgant.common.limits import MAX_FINGERPRINT_LENGTH, MAX_LABEL_LENGTH
from fedgant.common.names import check_name
from fedgant.common.plan import Choice
from fedgant.common.wire import chunks
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorServicer
from fedgant.server.access.gate import INVITED_NAME, MEMBER, Context
from fedgant.server.live.contacts import Stated
from fedgant.server.live.ledger import Ledger
from fedgant.server.live.status_feed import StatusFeed
from fedgant.server.logic.admission import Applicant, DataOffer, check_rounds, existing_seat
from fedgant.server.logic.refusal import RefusalError, RefusalKind
from fedgant.server.logic.tasks import Task, Verdict, is_unscored, owes_audition
from fedgant.server.logic.terms import terms_of
from fedgant.server.service.downloads import Downloads
from fedgant.server.service.masking import MaskingRelay
from fedgant.server.service.restoration import Restorer
from fedgant.server.service.sessions import Sessions, hash_ticket
from fedgant.server.service.statements import Statements
from fedgant.server.service.status_streams import StatusStreams
from fedgant.server.service.submissions import Push, Submissions
from fedgant.server.service.uploads import Upload, Uploads

Parts: TypeAlias = AsyncIterator[
    pb.PushDiffRequest
    | pb.SubmitSamplesRequest
    | pb.SubmitSummaryRequest
    | pb.SubmitSumsRequest
    | pb.SubmitRetrainingRequest
    | pb.ResendFileRequest
]

_STATEMENTS_AT_ONCE = 100


class Servicer(CoordinatorServicer):
    def __init__(
        self,
        ledger: Ledger,
        status: StatusFeed,
        submissions: Submissions,
        uploads: Uploads,
        downloads: Downloads,
        restorer: Restorer,
    ) -> None:
        self._ledger = ledger
        self._sessions = Sessions(ledger)
        self._submissions = submissions
        self._masking = MaskingRelay(ledger)
        self._statements = Statements(ledger)
        self._streams = StatusStreams(ledger, status)
        self._uploads = uploads
        self._downloads = downloads
        self._restorer = restorer

    def _identify(self, ticket: str) -> str:
        return self._sessions.identify(ticket, INVITED_NAME.get())

    def _signed(self, verdict: Verdict, subject: Subject) -> pb.Verdict:
        return pb.Verdict(**dataclasses.asdict(verdict), statement=self._statements.on(subject))

    async def GetPlan(self, request: pb.GetPlanRequest, context: Context) -> pb.GetPlanResponse:
        state = self._ledger.state
        return pb.GetPlanResponse(
            plan_json=state.charter.plan.to_wire(),
            terms_json=terms_of(state.charter),
            auditions_closed=bool(state.rounds),
            metric=state.settings.evaluation.metric,
            takes_fewer_samples=True,
            statement=self._statements.on_terms,
            rounds=state.total_rounds,
        )

    async def RefuseTerms(
        self, request: pb.RefuseTermsRequest, context: Context
    ) -> pb.RefuseTermsResponse:
        if request.name:
            check_name(request.name)
        if not re.fullmatch(r"[a-z_.]{0,60}", request.setting):
            raise InputError("That is not the key of a setting.")
        name = request.name or INVITED_NAME.get()
        self._sessions.check_claim(name, INVITED_NAME.get())
        self._sessions.note_refused_terms(name, request.setting)
        return pb.RefuseTermsResponse()

    async def Join(self, request: pb.JoinRequest, context: Context) -> pb.JoinResponse:
        self._sessions.check_run(request.run_id)
        applicant = _applicant(request, INVITED_NAME.get())
        for name in (applicant.name, self._sessions.holder_of(request.ticket)):
            self._sessions.check_claim(name, INVITED_NAME.get())
        earlier = existing_seat(self._ledger.state, applicant, self._ledger.attendance())
        if request.only_if_seated and not earlier:
            return pb.JoinResponse()
        client = await self._sessions.join(applicant)
        state = self._ledger.state
        return pb.JoinResponse(
            name=client.name,
            seat=list(state.clients).index(client.name),
            shard=client.shard,
            evidence_settled=bool(client.evidence) or not owes_audition(state, client.name),
            frozen=sorted(self._downloads.frozen),
            chunk_bytes=self._downloads.chunk_bytes,
            uploads=self._uploads.unfinished(client.name),
        )

    async def DeclareSpending(
        self, request: pb.DeclareSpendingRequest, context: Context
    ) -> pb.DeclareSpendingResponse:
        name = self._identify(request.ticket)
        figures = {key: getattr(request, key) for key in Spending.model_fields}
        verdict = await self._submissions.declare_spending(name, figures)
        return pb.DeclareSpendingResponse(verdict=_verdict(verdict))

    async def NextTask(self, request: pb.NextTaskRequest, context: Context) -> pb.NextTaskResponse:
        name = self._identify(request.ticket)
        # It may have been shut out when the rounds were raised, and be back without a new Join.
        check_rounds(self._ledger.state, self._ledger.state.clients[name].max_rounds)

        def unheard() -> Sequence[Amendment]:
            made, is_asked = self._ledger.state.amendments, request.HasField("amendments_known")
            return made if is_asked and len(made) > request.amendments_known else ()

        stated = Stated(**{field.name: value for field, value in request.activity.ListFields()})
        task = await self._sessions.next_task(
            name, lambda task: _task_message(task) == request.known and not unheard(), stated
        )
        expires = self._ledger.folder.invite_list.expiry_of(name)
        return pb.NextTaskResponse(
            amendments=[pb.Amendment(**amendment.model_dump()) for amendment in unheard()],
            task=_task_message(task),
            wanted=self._restorer.wanted_from(name, request.can_resend),
            invite_expires=int(expires.timestamp()) if expires else 0,
            unscored=is_unscored(self._ledger.state, name),
        )

    async def PullModel(self, request: pb.PullModelRequest, context: Context) -> AsyncIterator[Any]:
        name = self._identify(request.ticket)
        async for response in self._downloads.model(request, name):
            yield response

    async def PushDiff(
        self, request_iterator: AsyncIterator[pb.PushDiffRequest], context: Context
    ) -> pb.PushDiffResponse:
        header = (await anext(request_iterator, pb.PushDiffRequest())).header
        name = self._identify(header.ticket)
        self._sessions.check_run(header.run_id)
        push = Push(
            round=header.round,
            base_model=header.base_model,
            epoch_losses=tuple(header.epoch_losses),
            base_accuracy=header.base_accuracy,
            upload=_upload(header, request_iterator),
        )
        verdict = await self._submissions.push_diff(name, push)
        return pb.PushDiffResponse(verdict=self._signed(verdict, Subject.of_diff(name, push.round)))

    async def GetMasking(
        self, request: pb.GetMaskingRequest, context: Context
    ) -> pb.GetMaskingResponse:
        return self._masking.question(self._identify(request.ticket), request.round, request.stage)

    async def SubmitMasking(
        self, request: pb.SubmitMaskingRequest, context: Context
    ) -> pb.SubmitMaskingResponse:
        name = self._identify(request.ticket)
        verdict = await self._masking.take(name, request.round, request.stage, request.answer)
        return pb.SubmitMaskingResponse(verdict=_verdict(verdict))

    async def SubmitHistogram(
        self, request: pb.SubmitHistogramRequest, context: Context
    ) -> pb.SubmitHistogramResponse:
        name = self._identify(request.ticket)
        verdict = await self._submissions.submit_histogram(name, request.counts)
        return pb.SubmitHistogramResponse(
            verdict=self._signed(verdict, Subject("class-counts", name))
        )

    async def SubmitSamples(
        self, request_iterator: AsyncIterator[pb.SubmitSamplesRequest], context: Context
    ) -> pb.SubmitSamplesResponse:
        header = (await anext(request_iterator, pb.SubmitSamplesRequest())).header
        name = self._identify(header.ticket)
        upload = _upload(header, request_iterator)
        verdict = await self._submissions.submit_samples(name, upload, header.class_groups)
        return pb.SubmitSamplesResponse(verdict=self._signed(verdict, Subject("evidence", name)))

    async def SubmitSummary(
        self, request_iterator: AsyncIterator[pb.SubmitSummaryRequest], context: Context
    ) -> pb.SubmitSummaryResponse:
        header = (await anext(request_iterator, pb.SubmitSummaryRequest())).header
        name = self._identify(header.ticket)
        upload = _upload(header, request_iterator)
        verdict = await self._submissions.submit_summary(name, upload)
        return pb.SubmitSummaryResponse(verdict=self._signed(verdict, Subject("evidence", name)))

    async def SubmitSums(
        self, request_iterator: AsyncIterator[pb.SubmitSumsRequest], context: Context
    ) -> pb.SubmitSumsResponse:
        header = (await anext(request_iterator, pb.SubmitSumsRequest())).header
        name = self._identify(header.ticket)
        upload = _upload(header, request_iterator)
        verdict = await self._submissions.submit_sums(
            name, header.round, header.final, header.gain_interval, upload
        )
        subject = Subject.of_test(name, header.round, header.final)
        return pb.SubmitSumsResponse(verdict=self._signed(verdict, subject))

    async def SubmitRetraining(
        self, request_iterator: AsyncIterator[pb.SubmitRetrainingRequest], context: Context
    ) -> pb.SubmitRetrainingResponse:
        header = (await anext(request_iterator, pb.SubmitRetrainingRequest())).header
        name = self._identify(header.ticket)
        upload = _upload(header, request_iterator)
        task = _task_of(header.task)
        verdict = await self._submissions.submit_retraining(name, task, upload)
        subject = Subject.of_retraining(name, task.kind, task.fold, task.bundle, task.round)
        return pb.SubmitRetrainingResponse(verdict=self._signed(verdict, subject))

    async def ResendFile(
        self, request_iterator: AsyncIterator[pb.ResendFileRequest], context: Context
    ) -> pb.ResendFileResponse:
        header = (await anext(request_iterator, pb.ResendFileRequest())).header
        name = self._identify(header.ticket)
        upload = _upload(header, request_iterator)
        verdict = await self._restorer.take(name, header.sha256, upload)
        return pb.ResendFileResponse(verdict=_verdict(verdict))

    async def GetUploads(
        self, request: pb.GetUploadsRequest, context: Context
    ) -> pb.GetUploadsResponse:
        name = self._identify(request.ticket)
        return pb.GetUploadsResponse(uploads=self._uploads.unfinished(name))

    async def PullReport(
        self, request: pb.PullReportRequest, context: Context
    ) -> AsyncIterator[Any]:
        name = self._identify(request.ticket)
        self._require_done()
        async for response in self._downloads.report(request, name):
            yield response

    async def PullStatements(
        self, request: pb.PullStatementsRequest, context: Context
    ) -> AsyncIterator[pb.PullStatementsResponse]:
        statements = self._statements.all_for(self._identify(request.ticket))
        while some := list(itertools.islice(statements, _STATEMENTS_AT_ONCE)):
            yield pb.PullStatementsResponse(statements=some)

    async def Leave(self, request: pb.LeaveRequest, context: Context) -> pb.LeaveResponse:
        self._sessions.leave(self._identify(request.ticket))
        return pb.LeaveResponse()

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(status=self._streams.now(request, MEMBER.get()))

    def WatchStatus(self, request: pb.WatchStatusRequest, context: Context) -> AsyncIterator[Any]:
        return self._streams.watch(request.changes, MEMBER.get())

    async def GetContributions(
        self, request: pb.GetContributionsRequest, context: Context
    ) -> pb.GetContributionsResponse:
        self._require_done()
        status = self._streams.now(pb.GetStatusRequest(brief=True), None)
        return pb.GetContributionsResponse(contributions=status.contributions, notes=status.notes)

    def _require_done(self) -> None:
        if (phase := self._ledger.state.phase) != "done":
            raise RefusalError(
                RefusalKind.NOT_CURRENT, f"The run is not done: its phase is {phase}."
            )


def _applicant(request: pb.JoinRequest, invited_name: str | None) -> Applicant:
    if not 0 < len(request.ticket) <= MAX_LABEL_LENGTH:
        raise InputError(f"A ticket has 1 to {MAX_LABEL_LENGTH:,} characters.")
    if request.name:
        check_name(request.name)
    own_data = None
    if request.HasField("own_data"):
        offered = request.own_data
        if not 0 < len(offered.fingerprint) <= MAX_FINGERPRINT_LENGTH:
            raise InputError(f"A fingerprint has 1 to {MAX_FINGERPRINT_LENGTH} characters.")
        own_data = DataOffer(offered.samples, offered.fingerprint, offered.name_hint)
    name = request.name or invited_name
    return Applicant(
        hash_ticket(request.ticket),
        name,
        own_data,
        request.evaluates,
        _choice(request),
        request.max_rounds,
    )


def _choice(request: pb.JoinRequest) -> Choice | None:
    if not request.evidence:
        return None
    try:
        return Choice.model_validate(
            {"evidence": request.evidence, "max_samples": request.max_samples}
        )
    except ValueError:
        raise InputError(
            "A client's evidence is private, none, or samples with a max_samples from 1."
        ) from None


def _task_message(task: Task) -> pb.Task:
    return pb.Task(**vars(task))


def _task_of(message: pb.Task) -> Task:
    fields = {field.name: getattr(message, field.name) for field in dataclasses.fields(Task)}
    fields |= {key: tuple(fields[key]) for key in ("class_weights", "slots")}
    fields["kind"] = {number: name for name, number in pb.Task.Kind.items()}.get(message.kind)
    return Task(**fields)


def _verdict(verdict: Verdict) -> pb.Verdict:
    return pb.Verdict(**dataclasses.asdict(verdict))


def _upload(header: Any, parts: Parts) -> Upload:
    if not re.fullmatch(r"([0-9a-f]{64})?", header.start.sha256):
        raise InputError("An upload's hash is a SHA-256 in lower-case hexadecimal.")
    return Upload(header.size, _pieces(parts), header.start.sha256, header.start.offset)


async def _pieces(parts: Parts) -> AsyncIterator[pb.Chunk | chunks.Chunk]:
    async for part in parts:
        yield part.chunk
