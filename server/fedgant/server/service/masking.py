"""Passing the small messages of secure aggregation between clients. Masked diffs are pushed."""

import asyncio

from fedgant.common.masking.roster import (
    KEY_BYTES,
    SEALED_BYTES,
    are_sound,
    is_signed,
    read_answer,
)
from fedgant.common.masking.rules import SITTING_OUT, Stage
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.aggregation.masked_sum import stored_roster
from fedgant.server.live.ledger import Ledger
from fedgant.server.logic import events
from fedgant.server.logic.masking_state import Masking
from fedgant.server.logic.refusal import RefusalError, RefusalKind
from fedgant.server.logic.state import Round
from fedgant.server.logic.tasks import ACCEPTED, Verdict, screen_masking


class MaskingRelay:
    """The messages are stored as files, since events are kept for good and shown to members."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._blobs = ledger.folder.blobs

    def question(self, name: str, number: int, stage: str) -> pb.GetMaskingResponse:
        """What this client needs for its answer. It never yields, so no file goes meanwhile."""
        if screen_masking(self._ledger.state, name, number, stage):
            raise RefusalError(RefusalKind.NOT_HELD, "That stage is not open to this client.")
        round_, masking = self._open()
        if stage == "shares":
            return pb.GetMaskingResponse(roster=stored_roster(self._blobs, masking).message)
        if stage == "diff":
            shares = self._answers("shares").items()
            sealed = {other: one.sealed_shares[name] for other, one in shares if other != name}
            return pb.GetMaskingResponse(sealed_shares=sealed)
        signatures = {other: one.signature for other, one in self._answers("signature").items()}
        return pb.GetMaskingResponse(survivors=sorted(round_.diffs), signatures=signatures)

    async def take(self, name: str, number: int, stage: str, answer: pb.MaskingAnswer) -> Verdict:
        if verdict := screen_masking(self._ledger.state, name, number, stage):
            return verdict
        if answer.sits_out:
            self._leave_out(name, SITTING_OUT.get(answer.sits_out, "its client sat the round out"))
            return ACCEPTED
        if not (sound := self._sound_part(name, answer)):
            self._leave_out(name, reason := f"its answer at the stage `{stage}` is not sound")
            return Verdict("REJECTED", reason)
        sound.DiscardUnknownFields()
        # If the run moves on meanwhile, the file is pruned with the round's others.
        file = await asyncio.to_thread(self._blobs.put, sound.SerializeToString())
        if verdict := screen_masking(self._ledger.state, name, number, stage):
            return verdict
        basis = sound.keys.basis.hex()
        self._ledger.record(events.MaskingAnswered(name=name, file=file, basis=basis))
        return ACCEPTED

    def _sound_part(self, name: str, answer: pb.MaskingAnswer) -> pb.MaskingAnswer | None:
        """The part that the open stage asks for, unless the other clients would refuse it."""
        round_, masking = self._open()
        sharers = masking.files("shares")
        if masking.stage == "keys":
            keys, samples = answer.keys, self._ledger.state.clients[name].samples
            if (keys.name, keys.samples) == (name, samples) and are_sound(keys):
                return pb.MaskingAnswer(keys=keys)
        elif masking.stage == "shares":
            sizes = {other: len(box) for other, box in answer.sealed_shares.items()}
            if sizes == dict.fromkeys(masking.weights.keys() - {name}, SEALED_BYTES):
                return pb.MaskingAnswer(sealed_shares=answer.sealed_shares)
        elif masking.stage == "signature":
            roster = stored_roster(self._blobs, masking)
            message = roster.survivors_digest(sharers, round_.diffs)
            if is_signed(roster.members[name], message, answer.signature):
                return pb.MaskingAnswer(signature=answer.signature)
        elif masking.stage == "unmasking":
            sizes = {other: len(share) for other, share in answer.unmasking_shares.items()}
            if sizes == dict.fromkeys(sharers, KEY_BYTES):
                return pb.MaskingAnswer(unmasking_shares=answer.unmasking_shares)
        return None

    def _leave_out(self, name: str, reason: str) -> None:
        round_, masking = self._open()
        if masking.has_survivors:
            self._ledger.record(events.UnmaskingDeclined(name=name, reason=reason))
        else:
            self._ledger.record(events.DiffRejected(name=name, round=round_.number, reason=reason))

    def _answers(self, stage: Stage) -> dict[str, pb.MaskingAnswer]:
        files = self._open()[1].files(stage)
        return {name: read_answer(self._blobs.checked(file)) for name, file in files.items()}

    def _open(self) -> tuple[Round, Masking]:
        round_ = self._ledger.state.open_round
        assert round_
        assert round_.masking
        return round_, round_.masking
