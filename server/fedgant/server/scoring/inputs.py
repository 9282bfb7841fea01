"""What the steps of `evaluate` are given: each client's files, and a way to show progress."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from safetensors.torch import load_file

from fedgant.common.data.images import Images
from fedgant.common.documents.status import Progress
from fedgant.common.names import natural_order
from fedgant.common.privacy.summary import Summary
from fedgant.common.tensors import state_dicts
from fedgant.common.tensors.compression import load_diff
from fedgant.server.logic.events import Diff
from fedgant.server.logic.state import State
from fedgant.server.storage.blobs import Blobs

Show = Callable[[Progress], None]
Item = TypeVar("Item")
LoadModel = Callable[[], state_dicts.Tensors]
"""Loads a model when it is needed, so that only one is in memory."""


@dataclass(frozen=True)
class ClientFiles:
    """What one auditioned client has sent."""

    name: str
    evidence: Images | Summary
    audition_model: LoadModel
    last_round_model: LoadModel | None


def client_files(state: State, blobs: Blobs) -> list[ClientFiles]:
    def local_model(base: str, diff: Diff) -> state_dicts.Tensors:
        return state_dicts.add(load_file(blobs.checked(base)), load_diff(blobs.checked(diff.file)))

    kind = Summary if state.settings.scoring.evidence == "private" else Images
    last_reports = state.last_reports()
    sent = []
    for name in sorted(state.clients, key=natural_order):
        client, last = state.clients[name], last_reports.get(name)
        if client.audition and client.evidence and client.has_auditioned:
            sent.append(
                ClientFiles(
                    name,
                    kind(**load_file(blobs.checked(client.evidence))),
                    partial(local_model, state.charter.initial_model, client.audition),
                    partial(local_model, last.base_model, last.diffs[name]) if last else None,
                )
            )
    return sent


def tracked(items: Sequence[Item], label: str, show: Show) -> Iterator[Item]:
    """Shows the progress about a hundred times as the items are used up."""
    total, start = len(items), time.monotonic()
    show(Progress(label=label, total=total))
    for done, item in enumerate(items, start=1):
        yield item
        if done % max(1, total // 100) == 0 or done == total:
            left = (time.monotonic() - start) / done * (total - done)
            show(Progress(label=label, done=done, total=total, seconds_left=left))
