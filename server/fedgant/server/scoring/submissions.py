"""The files that each auditioned client sent."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from safetensors.torch import load_file

from fedgant.common import tensors
from fedgant.common.compression import load_diff
from fedgant.common.data.images import Images
from fedgant.common.names import natural_order
from fedgant.common.summary import Summary
from fedgant.server.logic.events import Diff
from fedgant.server.logic.state import State
from fedgant.server.storage.blobs import Blobs

LoadModel = Callable[[], tensors.Tensors]
"""Models are loaded when they are needed, so that only one is in memory."""


@dataclass(frozen=True)
class Submission:
    name: str
    evidence: Images | Summary
    audition_model: LoadModel
    last_round_model: LoadModel | None


def collect_submissions(state: State, blobs: Blobs) -> list[Submission]:
    def local_model(base: str, diff: Diff) -> tensors.Tensors:
        return tensors.add(load_file(blobs.path(base)), load_diff(blobs.path(diff.file)))

    kind = Summary if state.settings.scoring.evidence == "private" else Images
    last_reports = state.last_reports()
    submissions = []
    for name in sorted(state.clients, key=natural_order):
        client, last = state.clients[name], last_reports.get(name)
        if client.audition and client.evidence and client.has_auditioned:
            submissions.append(
                Submission(
                    name,
                    kind(**load_file(blobs.path(client.evidence))),
                    partial(local_model, state.charter.initial_model, client.audition),
                    partial(local_model, last.base_model, last.diffs[name]) if last else None,
                )
            )
    return submissions
