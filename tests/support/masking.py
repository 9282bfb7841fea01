"""Secure aggregation by hand: members without a connection, and a coordinator that may lie."""

import json
import os
import signal
import threading

import safetensors.torch

from fedgant.client.connection import Connection
from fedgant.client.masking.attempt import Attempt
from fedgant.common.masking.rules import STAGES
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.live.ledger import Ledger
from support.impostor import Impostor

TAKEN = {"outcome": "ACCEPTED"}


def attempts(names, basis=bytes(32), samples=8):
    common = {"round": 1, "model": "", "basis": basis, "samples": samples}
    return {name: Attempt(name=name, **common) for name in names}


def roster_of(keys, weights=None, threshold=None):
    weights, threshold = weights or [1] * len(keys), threshold or max(3, len(keys) // 2 + 1)
    return pb.Roster(members=keys, weights=weights, threshold=threshold)


def sealed_for(name, sealed):
    """`sealed` has the shares by sender."""
    return {sender: boxes[name] for sender, boxes in sealed.items() if sender != name}


def die_at_each_stage(visited):
    """A client dies just before it sends, and the coordinator just before it acknowledges."""

    def die_once(label):
        if not (visited / label).exists():
            (visited / label).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def dying_before(send, place):
        def call(*arguments):
            die_once(f"client at {arguments[place].masking_stage}")
            return send(*arguments)

        return call

    def record(ledger, event, record=Ledger.record):
        record(ledger, event)
        if event.kind in ("masking-answered", "diff-accepted"):
            die_once(f"coordinator at {ledger.state.open_round.masking.stage}")

    Connection.submit_masking = dying_before(Connection.submit_masking, 1)
    Connection.push_diff = dying_before(Connection.push_diff, 2)
    Ledger.record = record


class MaskingImpostor(Impostor):
    """It has one real client, `a`, and plays four more.

    It takes `a` through its `steps`. Each is a stage, or a stage and a function that may change
    the `task` and what is `asked` before the client sees them.
    """

    def __init__(self, steps=STAGES, plan=(), federation=(), site_keys=()):
        super().__init__({"privacy": {"secure_aggregation": True}} | dict(plan))
        federation = {"clients": 5, "per_round": None, "quorum": None} | dict(federation)
        self.terms = json.dumps({"settings": {"federation": federation}})
        self.site_keys, self.steps, self.wanted = dict(site_keys), list(steps), ""
        self.answers, self.uploads, self.resent = [], [], None
        self.others, self.sealed, self.keys = {}, {}, []
        self._turn = threading.RLock()
        self._advance()

    def start_again(self, task, steps):
        self.task.CopyFrom(task)
        self.steps = steps
        self._advance()

    def _advance(self):
        with self._turn:
            if not self.steps:
                self.task = pb.Task(kind="COLLECT", model=self.task.model)
                return
            step = self.steps.pop(0)
            stage, change = (step, lambda _: None) if isinstance(step, str) else step
            # The same task twice would not be news.
            self.task.masking_stage, self.task.max_epochs = stage, len(self.steps)
            self.asked = self._honest(stage)
            change(self)

    def _honest(self, stage):
        if stage == "shares":
            return pb.GetMaskingResponse(roster=roster_of(self.keys))
        if stage == "diff" and self.sealed:
            for name, other in self.others.items():
                self.sealed[name] = other.share(roster_of(self.keys), 0, None)
            return pb.GetMaskingResponse(sealed_shares=sealed_for("a", self.sealed))
        if stage == "unmasking":
            for name, other in self.others.items():
                other.masks(sealed_for(name, self.sealed), "")
            return pb.GetMaskingResponse(
                survivors=[*"abcde"], signatures=self.signed("abcde", "bcd")
            )
        return pb.GetMaskingResponse(survivors=[*"abcde"])

    def signed(self, survivors, signers):
        """The played clients sign whatever the test wants."""
        fresh = {name: self.others[name].model_copy(update={"survivors": []}) for name in signers}
        return {name: fresh[name].sign([*survivors], self.site_keys.get(name)) for name in fresh}

    def GetPlan(self, request, context):
        response = super().GetPlan(request, context)
        response.terms_json = self.terms
        return response

    def NextTask(self, request, context):
        super().NextTask(request, context)
        with self._turn:
            return pb.NextTaskResponse(task=self.task, wanted=self.wanted)

    def GetMasking(self, request, context):
        return self.asked

    def SubmitMasking(self, request, context):
        self.answers.append(answer := request.answer)
        self.received.append(answer.sits_out or request.stage)
        if answer.HasField("keys"):
            self.others, self.sealed = attempts("bcde", answer.keys.basis), {}
            played = (other.keys(self.site_keys.get(name)) for name, other in self.others.items())
            self.keys = [answer.keys, *played]
        if answer.sealed_shares:
            self.sealed["a"] = answer.sealed_shares
        if answer.sits_out != "refused":
            self._advance()
        return pb.SubmitMaskingResponse(verdict=TAKEN)

    def PushDiff(self, requests, context):
        self.header, content = next(requests).header, b"".join(r.chunk.data for r in requests)
        self.uploads.append(safetensors.torch.load(content))
        self.received.append("diff")
        self._advance()
        return pb.PushDiffResponse(verdict=TAKEN)

    def ResendFile(self, requests, context):
        self.resent, self.wanted = b"".join(request.chunk.data for request in requests), ""
        return pb.ResendFileResponse()
