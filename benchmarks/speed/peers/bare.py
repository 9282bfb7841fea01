"""The floor under any round: gRPC streams of raw bytes, averaged as they arrive.

    bare.py serve PORT CLIENTS ROUNDS WEIGHTS [FOLDER]
    bare.py join PORT ROUNDS WEIGHTS

With FOLDER it is the durable floor: each upload is also hashed, and synced to a file there.
"""

import asyncio
import hashlib
import itertools
import os
import sys

import grpc
import numpy as np

CHUNK = 1 << 18
"""Values, which make 1 MiB."""


def flat_weights(path):
    return np.concatenate([array.astype(np.float32).ravel() for array in np.load(path).values()])


class Averager:
    def __init__(self, weights, clients, folder):
        self.weights, self.total = weights, np.zeros_like(weights)
        self.clients, self.folder = clients, folder
        self.paths = itertools.cycle(f"{folder}/{index}" for index in range(clients))
        self.round, self.reported = 1, 0
        self.moved_on = asyncio.Condition()

    async def until_round(self, number):
        async with self.moved_on:
            await self.moved_on.wait_for(lambda: self.round >= number)

    async def pull(self, request, _):
        await self.until_round(int(request))
        for start in range(0, len(self.weights), CHUNK):
            yield self.weights[start : start + CHUNK].tobytes()

    async def push(self, chunks, _):
        await (self._keep_and_add(chunks) if self.folder else self._add(chunks, lambda _: None))
        self.reported += 1
        if self.reported == self.clients:
            np.divide(self.total, self.clients, out=self.weights)
            self.total[:] = 0
            print(f"Round {self.round}/", flush=True)
            self.round, self.reported = self.round + 1, 0
            async with self.moved_on:
                self.moved_on.notify_all()
        return b""

    async def _add(self, chunks, keep):
        start = 0
        async for chunk in chunks:
            keep(chunk)
            self.total[start : start + CHUNK] += np.frombuffer(chunk, np.float32)
            start += CHUNK

    async def _keep_and_add(self, chunks):
        digest = hashlib.sha256()
        # Writing over a file is faster than making one, and fedgant does the same.
        with os.fdopen(os.open(next(self.paths), os.O_WRONLY | os.O_CREAT), "wb", 0) as file:
            await self._add(chunks, lambda chunk: (digest.update(chunk), file.write(chunk)))
            await asyncio.to_thread(os.fsync, file.fileno())


async def serve(port, clients, rounds, weights, folder=None):
    averager, server = Averager(flat_weights(weights), int(clients), folder), grpc.aio.server()
    handlers = {
        "Pull": grpc.unary_stream_rpc_method_handler(averager.pull),
        "Push": grpc.stream_unary_rpc_method_handler(averager.push),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await averager.until_round(int(rounds) + 1)
    await server.stop(1)


def join(port, rounds, weights):
    local = flat_weights(weights)
    starts = range(0, len(local), CHUNK)
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        pull, push = channel.unary_stream("/Bare/Pull"), channel.stream_unary("/Bare/Push")
        for number in range(1, int(rounds) + 1):
            chunks = pull(str(number).encode(), wait_for_ready=True)
            for start, chunk in zip(starts, chunks, strict=True):
                local[start : start + CHUNK] = np.frombuffer(chunk, np.float32)
            local += 1e-6
            push(local[start : start + CHUNK].tobytes() for start in starts)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        asyncio.run(serve(*sys.argv[2:]))
    else:
        join(*sys.argv[2:])
