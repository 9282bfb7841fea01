"""A TCP proxy that behaves like a poor link with a NAT on it."""

import asyncio
import contextlib
import socket
import struct
import threading
import time
from dataclasses import dataclass, field

_READ_BYTES = 1 << 14
_QUEUED_READS = 64
_NO_LINGER = struct.pack("ii", 1, 0)
"""With this, closing a socket resets its connection."""


class _Wire:
    """One direction of the link, which all connections share."""

    def __init__(self, bits_per_second):
        self._rate, self._free_at = bits_per_second / 8, 0.0
        self.carried = 0

    async def carry(self, size):
        self.carried += size
        self._free_at = max(self._free_at, time.monotonic()) + size / self._rate
        # Sleeping for each small read would add the timer's lateness to every one.
        if (busy := self._free_at - time.monotonic()) > 0.01:
            await asyncio.sleep(busy)


@dataclass(eq=False)
class _Flow:
    """One connection through the link."""

    relay: asyncio.Task
    writers: list
    used_at: float = field(default_factory=time.monotonic)
    is_forgotten: bool = False

    def reset(self):
        for writer in self.writers:
            with contextlib.suppress(OSError):
                connection = writer.get_extra_info("socket")
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self.relay.cancel()


class Middlebox:
    """It forgets a connection that has idled, and tells neither end, as a NAT does."""

    def __init__(self, target, round_trip=0.0, bits_per_second=1e12, idle_seconds=1e6):
        self._target, self._delay, self._idle_seconds = target, round_trip / 2, idle_seconds
        self.up, self.down = _Wire(bits_per_second), _Wire(bits_per_second)
        self.connections = self.forgotten = 0
        self.cut_after = None
        """Resets the connection that takes the bytes carried up past this."""
        self.on_carry = lambda: None
        """Is called each time that the link has carried some bytes, before it delivers them."""
        self._flows = set()

    def drop(self, silently=False):
        """Resets every connection, or forgets it. What is on its way is lost."""

        def drop_all():
            for flow in self._flows:
                if silently:
                    self._forget(flow)
                else:
                    flow.reset()

        self._loop.call_soon_threadsafe(drop_all)

    def _forget(self, flow):
        self.forgotten += not flow.is_forgotten
        flow.is_forgotten = True

    @contextlib.contextmanager
    def listening(self, listener):
        """Serves a bound socket from a thread, and gives its port."""
        self._loop = loop = asyncio.new_event_loop()
        stop = asyncio.Event()

        async def serve():
            async with await asyncio.start_server(self._relay, sock=listener):
                await stop.wait()
                for task in asyncio.all_tasks() - {asyncio.current_task()}:
                    task.cancel()

        def run():
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(serve())

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()

    async def _relay(self, near_reader, near):
        self.connections += 1
        flow = _Flow(asyncio.current_task(), writers := [near])
        self._flows.add(flow)
        try:
            far_reader, far = await asyncio.open_connection(*self._target)
            writers.append(far)
            async with asyncio.TaskGroup() as group:
                for reader, writer, wire in (
                    (near_reader, far, self.up),
                    (far_reader, near, self.down),
                ):
                    queue = asyncio.Queue(_QUEUED_READS)
                    group.create_task(self._take(reader, queue, wire, flow))
                    group.create_task(self._deliver(queue, writer, flow))
        except* (OSError, asyncio.CancelledError):
            pass
        finally:
            self._flows.remove(flow)
            for writer in writers:
                writer.transport.abort()

    async def _take(self, reader, queue, wire, flow):
        while True:
            data = await reader.read(_READ_BYTES)
            if time.monotonic() - flow.used_at > self._idle_seconds:
                self._forget(flow)
            if flow.is_forgotten:
                return
            flow.used_at = time.monotonic()
            await wire.carry(len(data))
            self.on_carry()
            if wire is self.up and self.cut_after and wire.carried > self.cut_after:
                self.cut_after = None
                raise ConnectionResetError
            await queue.put((time.monotonic() + self._delay, data))
            if not data:
                return

    async def _deliver(self, queue, writer, flow):
        while True:
            due, data = await queue.get()
            await asyncio.sleep(due - time.monotonic())
            if flow.is_forgotten:
                continue
            if not data:
                raise ConnectionResetError
            writer.write(data)
            await writer.drain()
