"""Whether a record's events are ones that a coordinator can have recorded under its settings.

Replaying takes any event at its word. These are the rules that decide a client's credit, and that
have been the same in every release.
"""

from collections.abc import Iterator

from fedgant.common.limits import MIN_SUMMED
from fedgant.common.text import listed
from fedgant.server.aggregation.class_weights import balanced_weights
from fedgant.server.audit.differences import differences
from fedgant.server.logic import events
from fedgant.server.logic.amendments import problems_with, what_is_new
from fedgant.server.logic.events import AUDITION, Event
from fedgant.server.logic.outliers import find_enormous
from fedgant.server.logic.retraining import due_coalitions, is_unfinished
from fedgant.server.logic.rounds import pick_clients
from fedgant.server.logic.state import State
from fedgant.server.logic.tasks import task_for
from fedgant.server.logic.transitions import apply
from fedgant.server.report.record import RunRecord
from fedgant.server.scoring.bundle_reports import tested_bundles

_RESTING_ON_COUNTS = events.HistogramReceived, events.ClassWeightsSet


def history_problems(record: RunRecord) -> Iterator[str]:
    state = State.initial(record.charter)
    for event in record.events:
        is_hidden = record.stated and isinstance(event, _RESTING_ON_COUNTS)
        if not is_hidden and (problem := _broken_rule(state, event)):
            yield f"evidence/record.json: {problem}"
        state = apply(state, event)
    if record.stated and state.settings.privacy.show_class_counts:
        yield "evidence/record.json withholds the evidence, and the terms do not hide class counts"
    if record.stated and record.scoring.enabled != bool(record.stated.valuation):
        yield "evidence/record.json lacks the members' values, or has them without scoring"
    if not (record.findings or record.stated) and state.tested_auditions():
        yield "evidence/record.json has auditions, and lacks the findings of their scoring"
    if state.open_round or state.rounds_done != state.total_rounds:
        yield f"evidence/record.json has {state.rounds_done} of {state.total_rounds} rounds"
    if is_unfinished(state):
        yield "evidence/record.json has a retraining that has not ended"
    if record.findings and record.scoring.retrains:
        audited = {number: len(values) for number, values in record.generated.items()}
        if audited != {bundle.number: len(bundle.slots) for bundle in tested_bundles(state)}:
            yield "evidence/record.json lacks the audit of a bundle, or has one too many"
    if record.evaluation and record.evaluation.round != state.kept_round:
        yield f"evidence/record.json has the figures of another round than {state.kept_round}"


def _broken_rule(state: State, event: Event) -> str | None:
    federation, round_, number = state.settings.federation, state.open_round, len(state.rounds)
    match event:
        case events.SettingsAmended() | events.ClientRevoked() | events.ClientReadmitted():
            if found := problems_with(state, event):
                return f"it has an amendment that the run could not take. {' '.join(found)}"
            if what_is_new(state, event) != event:
                return "it has an amendment that changes nothing"
        case events.ClientJoined() | events.DiffAccepted() if (
            event.name in state.revoked and not state.has_all_rounds
        ):
            return f"{event.name} takes part while it is shut out"
        case events.ClientJoined() if len({*state.clients, event.name}) > federation.clients:
            return f"{event.name} joins, and the run's {federation.clients} seats are taken"
        case events.HistogramReceived() if state.charter.plan.images.task == "single-label":
            is_exact = not state.settings.privacy.epsilon
            if is_exact and sum(event.counts) != state.clients[event.name].samples:
                return f"the class counts of {event.name} do not add up to its number of images"
        case events.ClassWeightsSet():
            is_wrong = any(differences([*event.weights], [*balanced_weights(state)]))
            if is_wrong or not state.awaits_counts:
                return "the class weights do not follow from the terms and the clients' counts"
        case events.RoundOpened():
            drawn = pick_clients(state.clients, federation.picks, state.settings.seed, number + 1)
            if round_:
                return f"round {number + 1} opens before round {number} has closed"
            if number >= state.total_rounds:
                return f"round {number + 1} opens, and the run has {state.total_rounds}"
            if wrong := sorted({*event.picked} ^ {*drawn}):
                return f"round {number + 1} differs from the seed's draw in {listed(wrong)}"
        case events.StandInsPicked():
            if not round_ or not {*event.picked} <= state.clients.keys() - {*round_.picked}:
                return f"{listed(event.picked)} cannot have stood in for round {number}"
            if round_.masking and round_.masking.stage != "keys":
                return f"round {number} takes stand-ins after its roster is fixed"
            needed = max(federation.diffs_needed, MIN_SUMMED if round_.masking else 0)
            if len(round_.answered) + len(event.picked) > needed:
                return f"round {number} takes more stand-ins than its quorum needs"
        case events.DiffAccepted() if event.round != AUDITION:
            if not (round_ and event.round == number and round_.awaits(event.name)):
                return f"round {event.round} takes a diff from {event.name} that it did not ask for"
        case events.RoundSealed() if round_ and round_.masking:
            least = max(round_.masking.threshold, MIN_SUMMED)
            if len(round_.diffs) < least:
                return f"round {number} unmasks a sum of fewer than {least} diffs"
        case events.DiffExcluded():
            enormous = round_ and find_enormous(state, round_)
            if not enormous or enormous.name != event.name:
                return f"round {number} leaves out the diff of {event.name}, which is not enormous"
        case events.SoloReceived():
            task = task_for(state, event.name)
            if (task.kind, task.fold) != ("SOLO", event.fold):
                return f"a solo model of {event.name} is taken, and was not asked for"
        case events.BundleOpened():
            due = due_coalitions(state, event.fold, {*event.clients})
            if not event.coalitions or event.coalitions != due[: len(event.coalitions)]:
                return f"a bundle of fold {event.fold + 1} has other coalitions than were due"
        case events.RunStopped() if not state.rounds_done <= event.last_round <= number:
            return f"the run is stopped after round {event.last_round}, when it is at {number}"
    return None
