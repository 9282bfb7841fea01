"""A real coordinator on a loopback socket in this process, and a client driven call by call."""

import asyncio
import contextlib
import json
import queue
import threading
import uuid
from pathlib import Path

import grpc
import pytest
import safetensors.torch
import torch

from fedgant.common.config.loader import load_settings
from fedgant.common.tensors import state_dicts
from fedgant.common.wire import chunks
from fedgant.common.wire.channel import Destination
from fedgant.common.wire.network import Address
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub
from fedgant.server.access import invites
from fedgant.server.coordinator import Coordinator
from fedgant.server.listener import Listener
from fedgant.server.startup.preparation import create_or_resume, prepare
from fedgant.server.storage.folders import RunFolder
from support.chunks import chunks_of

OWN_DATA = {
    "data.classes": ["bag", "sneaker", "trouser"],
    "data.shape": [1, 28, 28],
    "federation.clients": 2,
    "federation.rounds": 2,
    # Diffs made by hand are far larger than the model.
    "federation.max_norm_ratio": None,
    "scoring.evidence": "none",
    "scoring.gant.steps": 5,
}


class Served:
    def __init__(self, folder, address, stack):
        self.folder, self.address, self._stack = folder, address, stack
        self.channel = self.dial(Destination(address))
        self.stub = CoordinatorStub(self.channel)

    def dial(self, destination):
        return self._stack.enter_context(destination.open_channel())

    def status(self):
        return self.stub.GetStatus(pb.GetStatusRequest()).status

    def seat(self, name, samples=16, evaluates=False):
        return HandClient(self.stub, name, samples, evaluates)

    def invite(self, name, role="client", address=None, tls_ca=None, folder=None):
        file = Path(f"{uuid.uuid4().hex}.invite")
        invites.invite(folder or self.folder, name, role, address or self.tls, file, tls_ca)
        return Destination.parse(str(file))

    def seat_invited(self, name):
        return HandClient(CoordinatorStub(self.dial(self.invite(name))), name, 16)


@contextlib.contextmanager
def coordinator(changes=(), base=OWN_DATA, port=0, trust="anyone", own=None, tls_host="127.0.0.1"):
    """It listens on `address` as `trust` says, and on `tls` for the invited."""
    settings = load_settings(None, defaults=base | dict(changes))
    preparation = prepare(settings, [], torch.device("cpu"))
    folder, ready = RunFolder(Path("run").absolute()), queue.Queue()

    async def serve():
        live = Coordinator(folder, preparation, clients_outlive=False)
        live.start()
        async with (
            Listener(live, Address("127.0.0.1", port), trust, None) as first,
            Listener(live, Address(tls_host, 0), "invited", own) as second,
        ):
            stop = asyncio.Event()
            driving = asyncio.create_task(live.drive())
            ready.put((first.address, second.address, asyncio.get_running_loop(), stop, driving))
            await stop.wait()
            driving.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await driving

    with folder.claimed():
        preparation = create_or_resume(folder, settings, [], preparation)
        thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        thread.start()
        address, tls, loop, stop, driving = ready.get(timeout=30)
        try:
            with contextlib.ExitStack() as stack:
                served = Served(folder, address, stack)
                served.tls = tls
                yield served
            assert not driving.done() or driving.exception() is None
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


def code_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code()


class HandClient:
    def __init__(self, stub, name, samples, evaluates=False):
        self.stub, self.name, self.ticket = stub, name, f"ticket of {name}"
        self.run_id = json.loads(stub.GetPlan(pb.GetPlanRequest()).plan_json)["run_id"]
        own_data = pb.JoinRequest.OwnData(samples=samples, fingerprint=name)
        stub.Join(
            pb.JoinRequest(
                run_id=self.run_id,
                ticket=self.ticket,
                name=name,
                own_data=own_data,
                evaluates=evaluates,
            )
        )

    def await_task(self, kind, number=0, final=False):
        task = pb.Task()
        for _ in range(20):
            task = self.stub.NextTask(pb.NextTaskRequest(ticket=self.ticket, known=task)).task
            if (task.kind, task.round, task.final) == (pb.Task.Kind.Value(kind), number, final):
                return task
        raise AssertionError(f"the task is still {task}")

    def pull(self, task):
        parts = self.stub.PullModel(pb.PullModelRequest(ticket=self.ticket, model=task.model))
        return safetensors.torch.load(b"".join(chunks.verified(part.chunk) for part in parts))

    def filled(self, task, value):
        return {name: torch.full_like(tensor, value) for name, tensor in self.pull(task).items()}

    def push(self, task, diff, damage=lambda pieces: pieces, **changes):
        return _answer(self.stub.PushDiff(iter(self._parts(task, diff, damage, changes))))

    def start_push(self, task, diff, resume, **changes):
        """Sends the header, and the rest once the event `resume` is set. Gives a future."""
        header, *rest = self._parts(task, diff, list, changes)

        def slowly():
            yield header
            resume.wait(60)
            yield from rest

        return self.stub.PushDiff.future(slowly())

    def _parts(self, task, diff, damage, changes):
        content = diff if isinstance(diff, bytes) else state_dicts.encode(diff)
        fields = {
            "ticket": self.ticket,
            "run_id": self.run_id,
            "round": task.round,
            "base_model": task.model,
            "size": len(content),
            "epoch_losses": [1.0],
        }
        parts = [pb.PushDiffRequest(header=fields | changes)]
        return parts + [pb.PushDiffRequest(chunk=c) for c in damage(chunks_of(content))]

    def submit_histogram(self, counts):
        request = pb.SubmitHistogramRequest(ticket=self.ticket, counts=counts)
        return _answer(self.stub.SubmitHistogram(request))

    def submit_samples(self, x, y):
        content = state_dicts.encode({"x": x, "y": y})
        parts = [pb.SubmitSamplesRequest(header={"ticket": self.ticket, "size": len(content)})]
        parts += [pb.SubmitSamplesRequest(chunk=chunk) for chunk in chunks_of(content)]
        return _answer(self.stub.SubmitSamples(iter(parts)))

    def submit_summary(self, sums, counts):
        content = state_dicts.encode({"sums": sums, "counts": counts})
        parts = [pb.SubmitSummaryRequest(header={"ticket": self.ticket, "size": len(content)})]
        parts += [pb.SubmitSummaryRequest(chunk=chunk) for chunk in chunks_of(content)]
        return _answer(self.stub.SubmitSummary(iter(parts)))

    def submit_sums(self, task, content, **changes):
        header = {"ticket": self.ticket, "size": len(content), "round": task.round}
        parts = [pb.SubmitSumsRequest(header=header | {"final": task.final} | changes)]
        parts += [pb.SubmitSumsRequest(chunk=chunk) for chunk in chunks_of(content)]
        return _answer(self.stub.SubmitSums(iter(parts)))

    def answer(self, task, content):
        content = content if isinstance(content, bytes) else state_dicts.encode(content)
        header = {"ticket": self.ticket, "size": len(content), "task": task}
        parts = [pb.SubmitRetrainingRequest(header=header)]
        parts += [pb.SubmitRetrainingRequest(chunk=chunk) for chunk in chunks_of(content)]
        return _answer(self.stub.SubmitRetraining(iter(parts)))


def _answer(response):
    return f"{pb.Verdict.Outcome.Name(response.verdict.outcome)} {response.verdict.reason}".strip()
