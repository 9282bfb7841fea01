"""What a result says of the run's amendments, and of the credit that they may have cost."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedgant.common.documents.amendment import AUDITION_TIMEOUT, ROUND_TIMEOUT
from fedgant.common.documents.report import Notice
from fedgant.server.free_riders.checks import Credit
from fedgant.server.logic.state import State

_MOST_IN_A_NOTE = 5


def notes_on_amendments(state: State) -> Iterator[Notice]:
    if state.amendments:
        first = [one.model_dump(mode="json") for one in state.amendments[:_MOST_IN_A_NOTE]]
        yield Notice.of("amended", first=first, count=len(state.amendments))
    if state.bundle_rounds and state.settings.scoring.retrains:
        planned, as_amended = state.bundle_rounds, state.settings.federation.rounds
        if planned not in (as_amended, state.total_rounds):
            yield Notice.of("retrained-as-planned", planned=planned, rounds=state.total_rounds)


def flags_on_amendments(state: State, name: str, credit: Credit) -> Iterator[Notice]:
    """An operator can make a client miss its work, by shutting it out or by cutting its time."""
    if not state.amendments:
        return
    client, agreed = state.clients[name], state.charter.settings
    is_scored = state.has_solos(name) if agreed.scoring.retrains else client.has_auditioned

    def cost(rounds: Sequence[int]) -> dict[str, object]:
        whole = replace(credit, credited=credit.credited + len(rounds))
        parts = [credit.participation, whole.participation] if is_scored and rounds else []
        return {"in_rounds": rounds, "parts": parts}

    missed = [round_ for round_ in state.rounds if round_.was_missed_by(name)]
    if first := next((one for one in state.amendments if one.revoked == name), None):
        barred = [round_.number for round_ in missed if name in round_.shut_out]
        is_back = name not in state.revoked
        yield Notice.of("shut-out", when=first.when.lower(), is_back=is_back, **cost(barred))
    timeout = agreed.federation.round_timeout
    cut = {r.number: r.cut_timeout for r in missed if r.cut_timeout and name not in r.shut_out}
    if cut:
        figures = {"agreed": timeout, "least": min(cut.values()), **cost([*cut])}
        yield Notice.of("missed-shortened-rounds", **figures)
    is_late = client.has_late_solos or not (is_scored or client.audition_rejection)
    if is_late and not client.solo_rejection and name not in state.revoked:
        yield from _cut(state, "start", AUDITION_TIMEOUT, agreed.audition.timeout)
    bundles = state.retraining.bundles if state.retraining else ()
    is_absent = any(name not in bundle.clients or name in bundle.missed for bundle in bundles)
    is_left_out = client.solo_rejection or name in state.duplicates()
    if is_absent and not (is_left_out or name in state.revoked):
        yield from _cut(state, "retraining", ROUND_TIMEOUT, timeout)


def _cut(state: State, step: str, key: str, agreed: float) -> Iterator[Notice]:
    """A flag, if this timeout was below the agreed one at any time during that step."""
    values = [agreed]
    for amendment in state.amendments:
        for change in (change for change in amendment.changes if change.key == key):
            is_before = step == "retraining" and amendment.phase != "scoring"
            values = [*(() if is_before else values), change.after or agreed]
    if min(values) < agreed:
        yield Notice.of("missed-shortened-step", step=step, agreed=agreed, least=min(values))
