"""A client's log of all that it sends. It sits on the channel, so that no call can go around it."""

import itertools
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from fedgant.client.state_folder import DEFAULT_PARENT
from fedgant.common.errors import InputError, is_disk_full
from fedgant.common.files import for_owner_alone, sha256
from fedgant.common.text import counted, listed, printable
from fedgant.common.wire.channel import Destination
from fedgant.proto import coordinator_pb2 as pb

FILE_NAME = "sent.log"
_HEADINGS = "time\tto\twhat\tbytes\tsha256\tfields\n"
_SECRETS = {"ticket", "fingerprint"}
"""Either can take over this client's seat."""
_MOST_ITEMS = 200
_ROUTINE_SECONDS = 3600.0


def _diff(header: pb.PushDiffRequest.Header) -> str:
    if header.round:
        return f"Its changes to the model in round {header.round}"
    return "A model trained on its data alone (the audition)"


def _sums(header: pb.SubmitSumsRequest.Header) -> str:
    model = f"the model of round {header.round}" if header.round else "its own model"
    return f"How {'the final model' if header.final else model} did on its held-out images"


def _retraining(header: pb.SubmitRetrainingRequest.Header) -> str:
    task = header.task
    if task.kind == pb.Task.SOLO:
        return f"A model trained on its data alone, for fold {task.fold + 1}"
    if task.kind == pb.Task.TEST:
        return f"How the retrained models of bundle {task.bundle} did on its images"
    return f"Its changes to the retrained models of bundle {task.bundle}, in round {task.round}"


def _join(request: pb.JoinRequest) -> str:
    if request.only_if_seated:
        return "Its name and a mark of its data, to ask whether it has joined before"
    if request.HasField("own_data"):
        return "A request to join, with its name, its count of images and a mark of its data"
    return "A request to join, and for a shard"


def _resent(header: pb.ResendFileRequest.Header) -> str:
    if header.size:
        return "Another copy of a file that the coordinator has lost"
    return "Word that it will not send a file that the coordinator has lost"


def _masking(request: pb.SubmitMaskingRequest) -> str:
    parts = {
        "keys": "Its public keys",
        "sealed_shares": "Shares of its secrets, each encrypted for one other client,",
        "signature": "Its signature of the list of clients in the sum,",
        "unmasking_shares": "The shares that remove the masks from the sum,",
        "sits_out": "Word that it has no answer",
    }
    sent = (parts.get(field.name, field.name) for field, _ in request.answer.ListFields())
    return f"{listed(sent) or 'An empty answer'} for the masking of round {request.round}"


WORDS: dict[str, str | Callable[[Any], str]] = {
    "RefuseTerms": "Word that it will not join, with its name and the setting at fault",
    "Join": _join,
    "DeclareSpending": "Its privacy budget, and the noise that it adds",
    "PushDiff": _diff,
    "SubmitMasking": _masking,
    "SubmitHistogram": "Its count of images in each class",
    "SubmitSamples": "Sample IMAGES, with their labels",
    "SubmitSummary": "A noisy summary of its images and class counts",
    "SubmitSums": _sums,
    "SubmitRetraining": _retraining,
    "ResendFile": _resent,
    "Leave": "Word that it is leaving",
}
"""What each call sends, by its name. A function is given the request, or an upload's header."""

ROUTINE = {
    "GetPlan": "A request for the run's settings",
    "NextTask": "A heartbeat, which asks for a task and may give its device, speed and progress",
    "PullModel": "A request for a model",
    "GetMasking": "A request for the other clients' keys or shares",
    "GetUploads": "A request for how much of its uploads has arrived",
    "PullReport": "A request for the report",
    "PullStatements": "A request for the coordinator's signed statements",
    "GetStatus": "A request for the status",
    "WatchStatus": "A request to follow the status",
    "GetContributions": "A request for the shares",
}
"""These hold nothing about the site's data. Each is logged once an hour, and otherwise counted."""


class Masked(Iterator[Any]):
    """The requests of an upload whose file is masked, which its header does not say."""

    def __init__(self, requests: Iterator[Any]) -> None:
        self._requests = requests

    def __next__(self) -> Any:
        return next(self._requests)


class SentLog(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Adds a line to the log before each call. If it cannot, the call is not made."""

    def __init__(
        self, coordinator: Destination, state: Path | None, states: Path | None = None
    ) -> None:
        """Without a `state` folder, the log begins beside the default ones, and is moved later."""
        self.path = (state or states or DEFAULT_PARENT) / FILE_NAME
        self._to = f"{coordinator.address} ({'TLS' if coordinator.invite else 'unencrypted'})"
        self._writing = threading.RLock()
        self._early: list[str] | None = None if state else []
        self._last = ("", "")
        self._logged_at: dict[str, float] = {}
        self._unlogged = Counter[str]()

    def go_on_in(self, folder: Path) -> None:
        """Repeats this client's lines so far in its state folder, and writes only there."""
        with self._writing:
            early, self._early, self.path = self._early, None, folder / FILE_NAME
            if early:
                self._append("".join(early))

    def count_routine(self) -> None:
        """Logs how many routine calls have been made without a line of their own."""
        with self._writing:
            for method in list(self._unlogged):
                self._count(method)

    def _count(self, method: str) -> None:
        if count := self._unlogged.pop(method, 0):
            self._write(f"{ROUTINE[method]} ({counted(count, 'more time')})")

    def _on_request(self, *arguments: Any, **_: Any) -> Any:
        continuation, details, request = arguments
        method = details.method.rpartition("/")[2]
        with self._writing:
            if self._is_due(method):
                content = request.SerializeToString()
                self._note(method, request, len(content), sha256(content))
        return continuation(details, request)

    def _on_upload(self, *arguments: Any, **_: Any) -> Any:
        continuation, details, requests = arguments
        method = details.method.rpartition("/")[2]
        first = next(requests)
        header = _parsed(method, first).header
        how = ", masked" * isinstance(requests, Masked)
        with self._writing:
            self._note(method, header, header.size, header.start.sha256, how, header.start.offset)
        return continuation(details, itertools.chain([first], requests))

    intercept_unary_unary = intercept_unary_stream = _on_request
    intercept_stream_unary = intercept_stream_stream = _on_upload

    def _is_due(self, method: str) -> bool:
        if method not in ROUTINE:
            return True
        now = time.monotonic()
        if now - self._logged_at.get(method, -_ROUTINE_SECONDS) < _ROUTINE_SECONDS:
            self._unlogged[method] += 1
            return False
        self._logged_at[method] = now
        self._count(method)
        return True

    def _note(
        self, method: str, message: Message, size: int, digest: str, how: str = "", offset: int = 0
    ) -> None:
        words = ROUTINE.get(method) or WORDS.get(method, f"A message of the kind {method}")
        words = (words if isinstance(words, str) else words(message)) + how
        fields = json.dumps(_shown(message), ensure_ascii=False)
        is_again = method not in ROUTINE and self._last == (words, digest)
        end = f" (resumed at byte {offset:,})" if offset else " (again)" * is_again
        self._write(words + end, str(size), digest, fields)
        if method not in ROUTINE:
            self._last = words, digest

    def _write(self, words: str, size: str = "", digest: str = "", fields: str = "") -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        line = "\t".join(map(printable, (now, self._to, words, size, digest, fields))) + "\n"
        self._append(line)
        if self._early is not None:
            self._early.append(line)

    def _append(self, lines: str) -> None:
        """It keeps no file open, since one process may have thousands of clients."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "ab", opener=for_owner_alone) as file:
                file.write((lines if file.tell() else _HEADINGS + lines).encode())
        except OSError as error:
            if is_disk_full(error):
                raise OSError(error.errno, error.strerror, str(self.path)) from None
            raise InputError(
                f"Cannot write in {self.path.parent}: {error.strerror}. Choose another --state."
            ) from None


def _parsed(method: str, part: bytes) -> Any:
    return getattr(pb, f"{method}Request").FromString(part)


def _shown(value: Any) -> object:
    """A message or a field, for JSON. Bytes are only measured, since they may be keys."""
    if isinstance(value, Message):
        return {f.name: _shown(inner) for f, inner in value.ListFields() if f.name not in _SECRETS}
    if isinstance(value, bytes):
        return f"({counted(len(value), 'byte')})"
    if isinstance(value, int | float | str):
        return value
    if len(value) > _MOST_ITEMS:
        return f"({counted(len(value), 'item')})"
    if isinstance(value, Mapping):
        return {key: _shown(value[key]) for key in sorted(value)}
    return [*map(_shown, value)]
