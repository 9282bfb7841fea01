"""Which stored files a run still needs, and which clients could replace one."""

from fedgant.server.logic.state import REMEMBERED_ROUNDS, State, best_round


def files_needed(state: State) -> set[str]:
    """The stored files that the run can still use. They grow with the clients, not the rounds."""
    files = {state.model, state.final_model, state.charter.initial_model}
    numbers = {state.rounds_done, state.kept_round, best_round(state.held_out_values())}
    evaluations = [state.final_tests, *(state.rounds[n - 1].tests for n in numbers if n)]
    files |= {sums.file for tests in evaluations if tests for sums in tests.sums.values()}
    files |= {client.alone.file for client in state.clients.values() if client.alone}
    if state.open_round:
        files |= {diff.file for diff in state.open_round.diffs.values()}
    if state.settings.scoring.enabled:
        clients = state.clients.values()
        files |= {client.audition.file for client in clients if client.audition}
        files |= {client.evidence for client in clients if client.evidence}
        for name, round_ in state.last_reports().items():
            files |= {round_.base_model, round_.diffs[name].file}
        remembered = [*state.rounds[-REMEMBERED_ROUNDS:], *state.last_reports().values()]
        files |= {round_.sketches for round_ in remembered if round_.sketches}
    return files


def holders_of(state: State, file: str) -> list[str]:
    """The clients that have sent this stored file or, if it is a model, were to pull it."""
    for client in state.clients.values():
        if file in (client.evidence, client.audition and client.audition.file):
            return [client.name]
    if (tests := state.open_tests) and file == state.model_of(tests.round):
        return sorted(tests.asked)
    for round_ in reversed(state.rounds):
        if senders := [name for name, diff in round_.diffs.items() if diff.file == file]:
            return senders
        if file == round_.base_model:
            return list(round_.picked)
    return []
