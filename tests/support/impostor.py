"""A coordinator that says whatever a test tells it to, on a loopback socket."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from fedgant.common.files import sha256
from fedgant.common.models.build import build_model
from fedgant.common.tensors import state_dicts
from fedgant.common.wire.network import Address
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto import coordinator_pb2_grpc as rpc
from support.chunks import chunks_of
from support.states import new_run

PLAN = new_run().charter.plan


def sound_model():
    return state_dicts.snapshot(build_model("cnn", PLAN.images, 0))


class Impostor(rpc.CoordinatorServicer):
    def __init__(
        self, plan=(), model=None, task=(), seat=(), report=b'{"clients": [], "notes": []}'
    ):
        self.plan = json.loads(PLAN.to_wire()) | dict(plan)
        self.model = state_dicts.encode(sound_model()) if model is None else model
        self.task = pb.Task(
            **{"kind": "TRAIN", "round": 1, "model": sha256(self.model)} | dict(task)
        )
        self.seat, self.report = {"name": "a"} | dict(seat), report
        self.received, self.metric = [], "accuracy"

    @contextlib.contextmanager
    def listening(self):
        server = grpc.server(ThreadPoolExecutor(4))
        rpc.add_CoordinatorServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield Address("127.0.0.1", port)
        finally:
            server.stop(None).wait()

    def GetPlan(self, request, context):
        return pb.GetPlanResponse(plan_json=json.dumps(self.plan), metric=self.metric)

    def Join(self, request, context):
        return pb.JoinResponse(**self.seat)

    def NextTask(self, request, context):
        time.sleep(0.05 if request.known == self.task else 0)
        return pb.NextTaskResponse(task=self.task)

    def PullModel(self, request, context):
        return (pb.PullModelResponse(chunk=chunk) for chunk in chunks_of(self.model))

    def PullReport(self, request, context):
        yield from (pb.PullReportResponse(chunk=c) for c in chunks_of(self.report))

    def PushDiff(self, requests, context):
        self.received.append("diff")
        self.task = pb.Task(kind="COLLECT", model=self.task.model)
        return pb.PushDiffResponse(verdict={"outcome": "ACCEPTED"})

    def Leave(self, request, context):
        return pb.LeaveResponse()
