"""What the steps of `evaluate` are given: each client's files, and a way to show progress."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from safetensors.torch import load_file

from fedgant.common.data.images import Images
from fedgant.common.documents.status import Progress
from fedgant.common.privacy.summary import Summary
from fedgant.common.tensors import state_dicts
from fedgant.common.tensors.compression import load_diff
from fedgant.server.logic.state import Client, State
from fedgant.server.scoring.measurements import SharedCounts
from fedgant.server.storage.blobs import Blobs

Show = Callable[[Progress], None]
Item = TypeVar("Item")
LoadModel = Callable[[], state_dicts.Tensors]
"""Loads a model when it is needed, so that only one is in memory."""


@dataclass(frozen=True)
class ClientFiles:
    """What one auditioned client has sent."""

    name: str
    evidence: Images | Summary | None
    audition_model: LoadModel
    last_round_model: LoadModel | None
    sample_groups: tuple[int, ...] = ()
    """How many groups each class of its sample batch comes from, if it has groups."""
    samples_asked: int = 0
    """How many its batch would have had, with consent for all."""


def client_files(state: State, blobs: Blobs) -> list[ClientFiles]:
    def local_model(base: str, diff: str) -> state_dicts.Tensors:
        return state_dicts.add(load_file(blobs.checked(base)), load_diff(blobs.checked(diff)))

    def evidence_of(client: Client) -> Images | Summary | None:
        kind = Summary if state.plan_of(client.name).epsilon else Images
        return kind(**load_file(blobs.checked(client.evidence))) if client.evidence else None

    last_reports = state.last_reports()
    sent = []
    for name in state.tested_auditions():
        client, last = state.clients[name], last_reports.get(name)
        if client.audition:
            sent.append(
                ClientFiles(
                    name,
                    evidence_of(client),
                    partial(local_model, state.charter.initial_model, client.audition.file),
                    partial(local_model, last.base_model, last.local_change(name))
                    if last and not last.masking
                    else None,
                    client.sample_groups,
                    state.plan_of(name).sample_batch_size(client.samples),
                )
            )
    return sent


def count_shared(sent: Sequence[ClientFiles], classes: int) -> SharedCounts:
    images, groups = torch.zeros(2, classes, dtype=torch.int64)
    for files in sent:
        if isinstance(files.evidence, Images):
            counts = files.evidence.histogram(classes)
            images += torch.tensor(counts)
            groups += torch.tensor(files.sample_groups or counts)
    return SharedCounts(images=tuple(images.tolist()), groups=tuple(groups.tolist()))


def tracked(items: Sequence[Item], label: str, show: Show) -> Iterator[Item]:
    """Shows the progress about a hundred times as the items are used up."""
    total, start = len(items), time.monotonic()
    show(Progress(label=label, total=total))
    for done, item in enumerate(items, start=1):
        yield item
        if done % max(1, total // 100) == 0 or done == total:
            left = (time.monotonic() - start) / done * (total - done)
            show(Progress(label=label, done=done, total=total, seconds_left=left))
