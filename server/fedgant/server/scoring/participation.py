"""How each client took part, by the run's events: its credit, its weight and its flags.

It takes no files, so an export can repeat it.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from fedgant.common.documents.report import Notice
from fedgant.common.names import natural_order
from fedgant.server.aggregation.aggregators import COUNT_CAP, capped_counts
from fedgant.server.free_riders.checks import Credit, credit_of
from fedgant.server.free_riders.copying import copying_of
from fedgant.server.logic.state import Client, State
from fedgant.server.scoring.amendments import flags_on_amendments
from fedgant.server.scoring.auditions import auditions_of, earlier_flags, flags_on_length


@dataclass(frozen=True)
class ClientHistory:
    """What the run's events say about one client, for scoring."""

    name: str
    samples: int
    histogram: tuple[int, ...] | None
    """None for a client with no complete audition, or that has sent no evidence."""
    weight: float
    """Its sample count, as FedAvg caps it."""
    credit: Credit
    flags: tuple[Notice, ...] = ()
    evidence: str | None = None
    """What it has sent, if the run leaves that to each client."""
    is_undertrained: bool = False
    """Whether its audition ended before it had learned much. Never, before method 8."""
    is_private: bool = False
    """Whether it trained with noise."""


def client_histories(state: State, must_converge: bool = False) -> list[ClientHistory]:
    """`must_converge` is for methods 1 to 7, which flag any audition whose loss still fell."""
    names = sorted(state.clients, key=natural_order)
    samples = {name: client.samples for name, client in state.clients.items()}
    weighed = capped_counts(samples, names, state.settings.federation.max_weight)
    capped, holders = capped_rounds(state), defaultdict(list)
    for name in names:
        holders[state.clients[name].fingerprint].append(name)
    owned_with = {name: own for own in state.settings.scoring.owners.values() for name in own}
    auditions = auditions_of(state)
    if must_converge:
        on_length, undertrained = earlier_flags(auditions), set()
    else:
        on_length = flags_on_length(auditions, state.charter.settings.max_audition_epochs)
        undertrained = {name for name, own in auditions.items() if own.is_undertrained}
    histories = []
    for name, weight in zip(names, weighed, strict=True):
        client, credit = state.clients[name], credit_of(state, name)
        flags = list(filter(None, [_flag_if_unscored(client) or on_length.get(name), credit.flag]))
        if copied := copying_of(state, name):
            credit = replace(credit, uncopied=copied.kept)
            flags.append(Notice.of("copied-model", source=copied.source, kept=copied.kept))
        flags += flags_on_amendments(state, name, credit)
        if capped[name]:
            least = float(min(capped[name].values()))
            figures = {"samples": client.samples, "least": least, "cap": COUNT_CAP}
            flags.append(Notice.of("weight-capped", **figures))
        # An owner's clients are paid as one, so the same images among them gain nothing.
        own = owned_with.get(name, (name,))
        if client.fingerprint and (
            twins := [n for n in holders[client.fingerprint] if n not in own]
        ):
            flags.append(Notice.of("same-images", others=twins))
        histogram = client.histogram if client.has_auditioned else None
        sent = (client.choice.evidence if client.evidence else "none") if client.choice else None
        histories.append(
            ClientHistory(
                name,
                client.samples,
                histogram,
                weight,
                credit,
                tuple(flags),
                sent,
                name in undertrained,
                bool(state.settings.privacy.epsilon),
            )
        )
    return histories


def _flag_if_unscored(client: Client) -> Notice | None:
    if client.audition_rejection:
        return Notice.of("audition-rejected", reason=client.audition_rejection)
    return None if client.audition and client.has_auditioned else Notice.of("audition-missed")


def capped_rounds(state: State) -> dict[str, dict[int, float]]:
    """By client, the rounds in which FedAvg capped its count, and what it weighed as in each."""
    samples = {name: client.samples for name, client in state.clients.items()}
    federation, capped = state.settings.federation, {name: dict[int, float]() for name in samples}
    for round_ in (
        state.rounds if federation.lambda_ is None and federation.aggregator == "mean" else ()
    ):
        counts = capped_counts(samples, list(round_.diffs), federation.max_weight)
        for name, count in zip(round_.diffs, counts, strict=True):
            if count < samples[name]:
                capped[name][round_.number] = count
    return capped
