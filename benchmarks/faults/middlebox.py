"""A TCP proxy that behaves like a poor link with a NAT on it."""

import asyncio
import contextlib
import threading
import time

_READ_BYTES = 1 << 14
_QUEUED_READS = 64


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


class Middlebox:
    """It forgets a connection that has idled, and tells neither end, as a NAT does."""

    def __init__(self, target, round_trip=0.0, bits_per_second=1e12, idle_seconds=1e6):
        self._target, self._delay, self._idle_seconds = target, round_trip / 2, idle_seconds
        self.up, self.down = _Wire(bits_per_second), _Wire(bits_per_second)
        self.connections = self.forgotten = 0
        self.cut_after = None
        """Resets the connection that takes the bytes carried up past this."""

    @contextlib.contextmanager
    def listening(self, listener):
        """Serves a bound socket from a thread, and gives its port."""
        loop = asyncio.new_event_loop()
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
        flow, writers = {"used_at": time.monotonic(), "is_forgotten": False}, [near]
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
                    group.create_task(self._deliver(queue, writer))
        except* (OSError, asyncio.CancelledError):
            pass
        finally:
            for writer in writers:
                writer.transport.abort()

    async def _take(self, reader, queue, wire, flow):
        while True:
            data = await reader.read(_READ_BYTES)
            if not flow["is_forgotten"] and time.monotonic() - flow["used_at"] > self._idle_seconds:
                flow["is_forgotten"] = True
                self.forgotten += 1
            if not flow["is_forgotten"]:
                flow["used_at"] = time.monotonic()
                await wire.carry(len(data))
                if wire is self.up and self.cut_after and wire.carried > self.cut_after:
                    self.cut_after = None
                    raise ConnectionResetError
                await queue.put((time.monotonic() + self._delay, data))
            if not data:
                return

    async def _deliver(self, queue, writer):
        while True:
            due, data = await queue.get()
            await asyncio.sleep(due - time.monotonic())
            if not data:
                raise ConnectionResetError
            writer.write(data)
            await writer.drain()
