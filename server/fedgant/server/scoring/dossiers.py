"""What scoring is told about each client, gathered from the run's records."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from safetensors.torch import load_file

from fedgant.common import tensors
from fedgant.common.convergence import Convergence
from fedgant.common.data.images import Images
from fedgant.common.names import natural_order
from fedgant.common.wording import counted
from fedgant.server.aggregation import COUNT_CAP, count_cap
from fedgant.server.logic.events import Diff
from fedgant.server.logic.state import Client, Round, State
from fedgant.server.storage.blobs import Blobs

LoadModel = Callable[[], tensors.Tensors]
"""Models are loaded when they are needed, so that only one is in memory."""


@dataclass(frozen=True)
class Evidence:
    histogram: tuple[int, ...]
    sample_batch: Images
    audition_model: LoadModel
    last_round_model: LoadModel | None


@dataclass(frozen=True)
class Dossier:
    name: str
    evidence: Evidence | None
    """None for a client with no complete audition, which is not scored."""
    rounds_picked: int = 0
    rounds_credited: int = 0
    flags: tuple[str, ...] = ()


def collect_dossiers(state: State, blobs: Blobs) -> list[Dossier]:
    last_reports = state.last_reports()
    cap = count_cap(client.samples for client in state.clients.values())
    dossiers = []
    for name in sorted(state.clients, key=natural_order):
        client = state.clients[name]
        picked = sum(name in round_.picked for round_ in state.rounds)
        credited = sum(_is_credited(round_, name) for round_ in state.rounds)
        flags = _audition_flags(state, client)
        if credited < picked:
            flags.append(
                f"Credited for {credited} of the {counted(picked, 'round')} that it was picked "
                "for. Its diffs for the rest were missing, rejected or all zero."
            )
        if client.samples > cap and state.settings.federation.lambda_ is None:
            flags.append(
                f"Its {client.samples:,} images weighed as {cap:,.0f} in FedAvg, which caps a "
                f"count at {COUNT_CAP} times the median."
            )
        evidence = _evidence(state, blobs, client, last_reports.get(name))
        dossiers.append(Dossier(name, evidence, picked, credited, tuple(flags)))
    return dossiers


def _is_credited(round_: Round, name: str) -> bool:
    return name in round_.diffs and round_.diffs[name].norm > 0


def _evidence(state: State, blobs: Blobs, client: Client, last: Round | None) -> Evidence | None:
    if not (client.audition and client.histogram and client.sample_batch):
        return None

    def local_model(base: str, diff: Diff) -> tensors.Tensors:
        return tensors.add(load_file(blobs.path(base)), load_file(blobs.path(diff.file)))

    return Evidence(
        client.histogram,
        Images(**load_file(blobs.path(client.sample_batch))),
        partial(local_model, state.charter.initial_model, client.audition),
        partial(local_model, last.base_model, last.diffs[client.name]) if last else None,
    )


def _audition_flags(state: State, client: Client) -> list[str]:
    if client.audition_rejection:
        return [f"Not scored: its audition was rejected, because {client.audition_rejection}."]
    if not (client.audition and client.has_auditioned):
        return ["Not scored: it had not auditioned when round 1 began."]
    plan = state.charter.plan
    trained_on = client.samples - plan.sample_batch_size(client.samples)
    convergence = Convergence(trained_on, plan.training.batch_size, len(plan.images.classes))
    # Late in an `auto` audition, even a steady fall is small beside all that was gained.
    is_enough = convergence.is_reached if plan.audition.epochs == "auto" else convergence.is_near
    if is_enough(client.audition.epoch_losses):
        return []
    return [
        f"Its audition did not near convergence in "
        f"{counted(len(client.audition.epoch_losses), 'epoch')}, so its share may be off. "
        "Raise audition.epochs or audition.lr."
    ]
