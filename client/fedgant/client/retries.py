"""Repeating calls through outages. gRPC's own retries buffer too little for an upload."""

import math
import random
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import grpc

from fedgant.common import logs
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.text import format_duration
from fedgant.common.wire.channel import Destination
from fedgant.common.wire.chunks import DamagedTransferError
from fedgant.common.wire.failures import has_expired, is_outage

_logger = logs.get_logger(__name__)

Result = TypeVar("Result")

OUTAGE_SECONDS = 30 * 60.0
"""How long a client waits for a coordinator that it has reached before, at the least."""

_MAX_PAUSE_SECONDS = 2.0
_MAX_DAMAGED_TRANSFERS = 5
_UNSTEADY_SECONDS = 600.0
_LONGEST_ATTEMPT_SECONDS = 60.0
"""The most that one attempt adds to an outage. Beyond that, a transfer was getting through, or this
process was stopped."""

_Code = grpc.StatusCode
_WRONG_INPUT = {
    _Code.INVALID_ARGUMENT,
    _Code.ALREADY_EXISTS,
    _Code.RESOURCE_EXHAUSTED,
    _Code.UNAUTHENTICATED,
    _Code.PERMISSION_DENIED,
}


class SupersededError(FedgantError):
    """The run has moved on from the task that the client is working on."""


class Retrier:
    """Repeats a call through outages and damaged transfers, and translates other gRPC errors."""

    def __init__(self, coordinator: Destination, wait: float, turn: threading.Semaphore) -> None:
        """An attempt waits for its `turn` among the calls of other clients."""
        self._coordinator = coordinator
        self._turn = turn
        self._address = coordinator.address
        self._wait_seconds = wait
        self._has_connected = False
        self._in_outage = False
        self._causes: set[str] = set()
        """Those of this outage that the log has named."""
        self._failed_at = self._progressed_at = -math.inf
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()

    @property
    def is_unsteady(self) -> bool:
        """Whether a call has had to be repeated lately, on a link that had been working."""
        return time.monotonic() - self._failed_at < _UNSTEADY_SECONDS

    def note_progress(self) -> None:
        """Says that a transfer has got further, so that every call's patience starts again."""
        self._progressed_at = time.monotonic()
        self._note_contact()

    def call(self, attempt: Callable[[], Result], in_turn: bool = True) -> Result:
        failures, damaged, waited, failed_at = 0, 0, 0.0, None
        while not self._closed.is_set():
            try:
                with self._turn if in_turn else nullcontext():
                    result = attempt()
            except (grpc.RpcError, DamagedTransferError) as error:
                if failed_at and self._progressed_at > failed_at:
                    failures, waited, failed_at = 0, 0.0, None
                if isinstance(error, DamagedTransferError) or error.code() == _Code.DATA_LOSS:
                    if (damaged := damaged + 1) == _MAX_DAMAGED_TRANSFERS:
                        raise FedgantError("Transfers keep arriving damaged.") from None
                elif not (is_outage(error) or self._awaits_renewal(error)):
                    raise self._translate(error) from None
                else:
                    before, failed_at = failed_at, time.monotonic()
                    waited += min(failed_at - (before or failed_at), _LONGEST_ATTEMPT_SECONDS)
                    self._wait_out(error, waited)
                if self._has_connected:
                    self._failed_at = time.monotonic()
                failures += 1
                pause = min(0.1 * 2 ** min(failures, 10), _MAX_PAUSE_SECONDS)
                self._closed.wait(pause * random.uniform(0.5, 1))
            else:
                self._note_contact()
                return result
        raise FedgantError("The connection is closed.")

    def _awaits_renewal(self, error: grpc.RpcError) -> bool:
        """A client that is under way sits out an expiry, so that a renewal alone brings it back."""
        return self._has_connected and has_expired(error)

    def _wait_out(self, error: grpc.RpcError, waited: float) -> None:
        patience = format_duration(self._wait_seconds)
        if self._awaits_renewal(error):
            if waited >= self._wait_seconds:
                raise InputError(f"{error.details()} Gave up after {patience}; --wait sets that.")
            self._in_outage = True
            self._name_once(f"{error.details()} Waiting for that for up to {patience}.")
            return
        if not self._closed.is_set() and (
            mismatch := self._coordinator.mismatch(error, self._has_connected)
        ):
            raise mismatch from None
        if waited >= self._wait_seconds:
            advice = self._coordinator.explain_unreachable(error)
            raise FedgantError(f"{advice} Gave up after {patience}; --wait sets that.") from None
        if self._closed.is_set():
            return
        if not self._in_outage:
            self._in_outage = True
            news = "Lost the coordinator" if self._has_connected else "No coordinator yet"
            _logger.info(f"{news} at {self._address}. Trying for up to {patience}.")
        self._name_once(self._coordinator.cause(error))

    def _name_once(self, cause: str) -> None:
        if cause and cause not in self._causes:
            self._causes.add(cause)
            _logger.warning(cause)

    def _note_contact(self) -> None:
        if self._in_outage and self._has_connected:
            _logger.info("Reconnected.")
        self._in_outage, self._has_connected = False, True
        self._causes.clear()
        self._wait_seconds = max(self._wait_seconds, OUTAGE_SECONDS)

    def _translate(self, error: grpc.RpcError) -> FedgantError:
        details = error.details() or error.code().name
        if error.code() == _Code.UNIMPLEMENTED:
            return FedgantError(f"{self._address} is not a fedgant coordinator. Check the port.")
        if error.code() == _Code.NOT_FOUND:
            return SupersededError(details)
        return InputError(details) if error.code() in _WRONG_INPUT else FedgantError(details)
