"""A live run's metrics. Anyone may read them, so none names a client or is one site's figure."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fedgant.common.documents.status import Phase, RoundStatus, RunStatus
from fedgant.server.live.contacts import STATES
from fedgant.server.live.ledger import Ledger
from fedgant.server.live.status_feed import StatusFeed
from fedgant.server.live.transfers import Direction
from fedgant.server.logic.alerts import KINDS, round_seconds
from fedgant.server.logic.observations import Observations
from fedgant.server.logic.time_left import typical_round

_CLIENT_STATES = sorted(
    {*STATES.values(), *get_args(Direction), "masking", "finished", "away", "revoked", "unknown"}
)
_FEWEST_POOLED = 2


def measure(ledger: Ledger, feed: StatusFeed) -> list[Metric]:
    """A figure that is not known has no sample. Every label has a fixed set of values."""
    status, observed = feed.now(brief=True), feed.observed()
    return [
        *_of_the_run(status),
        *_of_the_rounds(status, ledger),
        *_of_the_clients(status, ledger, observed),
        *_of_the_model(status, ledger.state.rounds_done),
        *_of_the_disk(observed),
    ]


def _of_the_run(status: RunStatus) -> Iterator[Metric]:
    about = "1 for the run's phase, and 0 for the others."
    phases = GaugeMetricFamily("fedgant_phase", about, labels=["run_id", "phase"])
    for phase in get_args(Phase):
        phases.add_metric([status.run_id, phase], float(phase == status.phase))
    yield phases
    yield _gauge(
        "time_left_seconds",
        "An estimate, without any scoring that has not begun.",
        status.seconds_left,
    )
    warnings = dict.fromkeys(KINDS, 0)
    for alert in status.alerts:
        warnings[alert.kind] += len(alert.clients) or 1
    yield _by("warnings", "The clients that each warning is about, or else 1.", "kind", warnings)


def _of_the_rounds(status: RunStatus, ledger: Ledger) -> Iterator[Metric]:
    state, now = ledger.state, ledger.now()
    yield _gauge("rounds_planned", "The rounds that the run is to have.", status.total_rounds)
    yield _gauge("rounds_done", "The rounds that have closed.", state.rounds_done)
    elapsed, timeout = round_seconds(state, now), state.settings.federation.round_timeout
    yield _gauge("round_elapsed_seconds", "How long the present round has taken so far.", elapsed)
    yield _gauge("round_typical_seconds", "The mean of the last five rounds.", typical_round(state))
    yield _gauge("round_timeout_seconds", "The setting federation.round_timeout.", timeout)
    closed, sites = status.rounds[: state.rounds_done], status.round_sites[: state.rounds_done]
    accepted, rejected = sum(s.reported for s in sites), sum(len(r.rejected) for r in closed)
    missed = sum(s.picked for s in sites) - accepted - rejected
    diffs = {"accepted": accepted, "rejected": rejected, "missed": missed}
    about = "The diffs that the closed rounds asked for."
    yield _by("diffs", about, "outcome", diffs, CounterMetricFamily)
    moved = {"up": sum(r.bytes_up for r in closed), "down": sum(r.bytes_down for r in closed)}
    about = "The diffs and models of the closed rounds."
    yield _by("transfer_bytes", about, "direction", moved, CounterMetricFamily)


def _of_the_clients(status: RunStatus, ledger: Ledger, observed: Observations) -> Iterator[Metric]:
    yield _gauge("seats", "The clients that the run has room for.", status.total_clients)
    yield _gauge(
        "quorum", "The diffs that a round needs.", ledger.attendance().quorum(ledger.state)
    )
    counts = Counter(client.state or "unknown" for client in status.clients)
    states = {state: counts[state] for state in _CLIENT_STATES}
    yield _by("clients", "The clients that have joined, by what they are doing.", "state", states)
    yield _gauge("clients_awaited", "The clients that the run waits for.", len(status.awaited))
    expected = (c.name for c in status.clients if c.state not in ("finished", "revoked"))
    heard_at = [contact.at for contact in map(observed.contacts.get, expected) if contact]
    silence = ledger.now() - min(heard_at) if heard_at else None
    yield _gauge("longest_silence_seconds", "Since the last heartbeat of any one client.", silence)


def _of_the_model(status: RunStatus, rounds_done: int) -> Iterator[Metric]:
    """The status has already left out whatever a privacy setting hides."""
    done = [round_ for round_ in status.rounds[:rounds_done][-2:] if round_.state == "done"]
    last = done[-1] if done else RoundStatus(round=0, state="done")
    sites = status.round_sites[last.round - 1] if done else None
    trained = sites.reported if sites else 0
    tested = sites.held_out_spread.sites if sites and sites.held_out_spread else 0
    yield _gauge("test_accuracy_ratio", "Of the latest model, on data.test.", last.accuracy)
    yield _gauge("test_loss", "Of the latest model, on data.test.", last.loss)
    loss = last.train_loss if trained >= _FEWEST_POOLED else None
    yield _gauge("train_loss", "Of the latest round, pooled over two or more clients.", loss)
    value = last.held_out if tested >= _FEWEST_POOLED else None
    about = "The run's metric on the held-out images, pooled over two or more clients."
    yield _by("held_out_ratio", about, "metric", {} if value is None else {status.metric: value})


def _of_the_disk(observed: Observations) -> Iterator[Metric]:
    free, size = (observed.disk.free, observed.disk.size) if observed.disk else (None, None)
    yield _gauge("disk_free_bytes", "Of the file system that has the run folder.", free)
    yield _gauge("disk_size_bytes", "Of the file system that has the run folder.", size)


def _gauge(name: str, about: str, value: float | None) -> Metric:
    return GaugeMetricFamily(f"fedgant_{name}", about, value)


def _by(
    name: str,
    about: str,
    label: str,
    values: Mapping[str, float],
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    family = kind(f"fedgant_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family
