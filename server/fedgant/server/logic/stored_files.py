"""Which stored files a run still needs, and which clients could replace one."""

from fedgant.server.logic.retraining_state import Bundle
from fedgant.server.logic.state import REMEMBERED_ROUNDS, Round, State, best_round


def files_needed(state: State) -> set[str]:
    """The stored files that the run can still use. They grow with the clients, not the rounds."""
    files = {state.model, state.final_model, state.charter.initial_model}
    numbers = {state.rounds_done, state.kept_round, best_round(state.held_out_values())}
    evaluations = [state.final_tests, *(state.rounds[n - 1].tests for n in numbers if n)]
    files |= {sums.file for tests in evaluations if tests for sums in tests.sums.values()}
    files |= {client.alone.file for client in state.clients.values() if client.alone}
    if state.rounds_done < state.total_rounds:
        files |= {*state.server_state.values(), *(v.file for v in state.variates.values())}
    if state.published:
        files |= {state.published, *(publication.changes for publication in state.publications)}
    if state.open_round:
        files |= files_of_round(state.open_round)
    if state.settings.scoring.enabled:
        clients = state.clients.values()
        files |= {client.audition.file for client in clients if client.audition}
        files |= {client.evidence for client in clients if client.evidence}
        for name, round_ in state.last_reports().items():
            if not round_.masking:
                files |= {round_.base_model, round_.local_change(name)}
        remembered = [*state.rounds[-REMEMBERED_ROUNDS:], *state.last_reports().values()]
        files |= {round_.sketches for round_ in remembered if round_.sketches}
    files |= {file for client in state.clients.values() for file in client.solos.values()}
    return files.union(*(_files_of(state, bundle) for bundle in _bundles(state)))


def files_kept_by_purge(state: State) -> set[str]:
    """Enough to verify a finished run, and to serve its results to a client that lacks them."""
    return {state.charter.initial_model, state.final_model}


def files_of_round(round_: Round) -> set[str]:
    """What its clients have sent."""
    stages = round_.masking.answers.values() if round_.masking else ()
    return {diff.file for diff in round_.diffs.values()}.union(*(s.values() for s in stages))


def _bundles(state: State) -> list[Bundle]:
    bundles = state.retraining.bundles if state.retraining else ()
    return [bundle for bundle in bundles if not bundle.is_dropped]


def _files_of(state: State, bundle: Bundle) -> set[str]:
    """Once its models are tested, they are needed only to audit the reports on GANT's set."""
    has_models = bundle.is_open or (bundle.files and state.settings.scoring.has_auditions)
    return {*bundle.files.values(), *([bundle.file] if has_models else [])}


def bundle_with(state: State, file: str) -> Bundle | None:
    """A bundle that needs this stored file, and could be trained again in its place."""
    if state.scores or (state.retraining and state.retraining.is_cut_short):
        return None
    return next((bundle for bundle in _bundles(state) if file in _files_of(state, bundle)), None)


def holders_of(state: State, file: str) -> list[str]:
    """The clients that have sent this stored file or, if it is a model, were to pull it."""
    for client in state.clients.values():
        if file in (
            client.evidence,
            client.audition and client.audition.file,
            *client.solos.values(),
        ):
            return [client.name]
    if (tests := state.open_tests) and file == state.model_of(tests.round):
        return sorted(tests.asked)
    if file == state.published:
        return sorted(state.open_tests.asked if state.open_tests else state.rounds[-1].picked)
    for round_ in reversed(state.rounds):
        if senders := [name for name, diff in round_.diffs.items() if diff.file == file]:
            return senders
        if file == round_.base_model:
            return list(round_.picked)
    return []
