"""How each event changes the state of a run."""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import assert_never

from fedgant.common.documents.amendment import TIMEOUTS, Amendment, Change
from fedgant.common.errors import InputError
from fedgant.common.limits import MOST_CHANGES
from fedgant.common.text import utc
from fedgant.server.logic import events, retraining_state
from fedgant.server.logic.amendable import amendable_values, amended
from fedgant.server.logic.events import AUDITION, Event
from fedgant.server.logic.masking_state import Masking
from fedgant.server.logic.retraining_state import Retraining
from fedgant.server.logic.state import Charter, Client, Round, SiteTests, State
from fedgant.server.logic.variates import variates_after

_LONG_ABSENCE_SECONDS = 20.0
"""An absence of the coordinator that may have cut its clients' connections and uploads."""


def apply(state: State, event: Event) -> State:
    match event:
        case events.RunStarted():
            return _start(state, event.at)
        case events.DeadlinesMoved():
            return _move_deadlines(state, event)
        case events.ClientJoined():
            new = Client(event.name, "", event.samples, event.shard, event.fingerprint)
            new = replace(new, rounds_before=len(state.rounds), choice=event.choice)
            client = new if event.afresh else state.clients.get(event.name, new)
            state = replace(state, refusals=tuple(r for r in state.refusals if r.name != new.name))
            client = replace(client, evaluates=client.evaluates or event.evaluates)
            client = replace(client, ticket_hash=event.ticket_hash, max_rounds=event.max_rounds)
            return _with_client(state, client)
        case events.TermsRefused():
            return replace(state, refusals=(*state.refusals, event))
        case events.SpendingDeclared():
            return _with_client(state, replace(state.clients[event.name], spending=event.spending))
        case events.HistogramReceived():
            return _with_client(state, replace(state.clients[event.name], histogram=event.counts))
        case events.SamplesReceived():
            client = replace(state.clients[event.name], evidence=event.file)
            return _with_client(state, replace(client, sample_groups=event.class_groups))
        case events.SummaryReceived():
            client = replace(state.clients[event.name], evidence=event.file)
            return _with_client(state, replace(client, histogram=event.histogram))
        case events.ClassWeightsSet():
            return replace(state, balanced_weights=event.weights, started_at=event.at)
        case events.DiffAccepted():
            return _accept(state, event)
        case events.DiffRejected():
            return _reject(state, event)
        case events.DiffExcluded():
            return _exclude(state, event)
        case events.PushIgnored():
            key = event.name, event.round, event.fault
            return replace(state, ignored={**state.ignored, key: event.reason})
        case events.RoundOpened():
            opened = Round(len(state.rounds) + 1, event.picked, state.model, event.at)
            if state.settings.privacy.secure_aggregation:
                opened = replace(opened, masking=Masking())
            return _marking_open_round(replace(state, rounds=(*state.rounds, opened)))
        case (
            events.MaskingAnswered()
            | events.RosterFixed()
            | events.MaskingAdvanced()
            | events.UnmaskingDeclined()
        ):
            if not (masking := state.rounds[-1].masking):
                raise ValueError("an event of secure aggregation comes in a run without it")
            return _with_round(state, replace(state.rounds[-1], masking=masking.after(event)))
        case events.StandInsPicked():
            picked = tuple(sorted((*state.rounds[-1].picked, *event.picked)))
            stand_ins = {**state.rounds[-1].stand_ins, **dict.fromkeys(event.picked, event.at)}
            return _with_round(state, replace(state.rounds[-1], picked=picked, stand_ins=stand_ins))
        case events.RoundSealed():
            return _with_round(state, replace(state.rounds[-1], stage="aggregating"))
        case events.RoundClosed():
            closed = replace(
                state.rounds[-1],
                stage="done",
                evaluation=event.evaluation,
                duration=event.at - state.rounds[-1].opened_at,
                bytes_down=event.bytes_down,
                inspections=event.inspections,
                sketches=event.sketches,
                corrected=event.corrected,
                model=event.model,
                train_loss=event.train_loss,
                client_accuracy=event.client_accuracy,
            )
            state = replace(state, model=event.model, server_state=event.server_state)
            if event.publication:
                latest = (*state.publications, event.publication)[-MOST_CHANGES:]
                state = replace(state, publications=latest)
            return _with_round(replace(state, variates=variates_after(state, closed)), closed)
        case events.EvaluationOpened():
            asked = frozenset(name for name, client in state.clients.items() if client.evaluates)
            if state.settings.training.local_layers and not event.final:
                # The others have no model of their own yet.
                asked = asked.intersection(state.last_reports())
            number = state.kept_round if event.final else state.rounds_done
            return _with_tests(state, SiteTests(number, event.final, asked, event.at))
        case events.SumsReceived():
            return _take_sums(state, event)
        case events.EvaluationClosed():
            return _close_tests(state, event)
        case events.SoloReceived():
            client = state.clients[event.name]
            solos = {**client.solos, event.fold: event.file}
            client = replace(client, solos=solos, has_late_solos=bool(state.rounds))
            return _with_client(state, client)
        case events.SoloRejected():
            client = replace(state.clients[event.name], solo_rejection=event.reason)
            return _with_client(state, client)
        case events.RetrainingOpened():
            # Ending the rounds early is no reason to drop a client that restarts hours later.
            return replace(state, retraining=Retraining(event.is_cheap, event.at), is_hurried=False)
        case events.BundleOpened():
            settled = replace(_retraining(state), members=state.retrained_members())
            rounds = state.bundle_rounds
            return replace(state, retraining=retraining_state.open_bundle(settled, event, rounds))
        case events.BundleAnswered() | events.BundleAveraged() | events.BundleClosed():
            return replace(state, retraining=retraining_state.advance(_retraining(state), event))
        case events.BundleDropped():
            without = retraining_state.drop_bundle(_retraining(state), event.number)
            return replace(state, retraining=without)
        case events.RetrainingEnded():
            ended = retraining_state.end(_retraining(state), event.is_cut_short)
            return replace(state, retraining=ended)
        case events.SettingsAmended() | events.ClientRevoked() | events.ClientReadmitted():
            return _marking_open_round(_amend(state, event))
        case events.RunStopped():
            is_news = event.last_round != state.stopped_after
            return replace(
                state,
                stopped_after=event.last_round,
                stopped_by=event.cause if is_news else state.stopped_by,
                is_hurried=event.cause == "operator",
                rounds=state.rounds[: event.last_round],
                failure=None,
            )
        case events.RunScored():
            return replace(state, scores=event, publications=())
        case events.ResultsCollected():
            return replace(state, collected=state.collected | {event.name})
        case events.RunFinished():
            return replace(state, finished=True)
        case events.RunFailed():
            return replace(state, failure=event.reason)
    assert_never(event)


def replay(charter: Charter, history: Iterable[Event]) -> State:
    return functools.reduce(apply, history, State.initial(charter))


def _start(state: State, now: float) -> State:
    """Applies a start or a resume, which restarts the deadlines.

    After a failure, clients whose diffs were rejected may try again, and a masked round asks
    for new keys if it still can.
    """
    if round_ := state.open_round:
        rejections = {} if state.failure else round_.rejections
        stand_ins = dict.fromkeys(round_.stand_ins, now)
        if (masking := round_.masking) and state.failure and masking.can_restart:
            round_ = replace(round_, masking=Masking(restarts=masking.restarts + 1))
        elif masking:
            declined = {} if state.failure else masking.declined
            round_ = replace(round_, masking=replace(masking, opened_at=now, declined=declined))
            # Whoever an earlier stage left out is not asked again, so its reason still holds.
            retried = replace(round_, rejections={})
            rejections = {
                name: reason
                for name, reason in round_.rejections.items()
                if name in rejections or not retried.awaits(name)
            }
        round_ = replace(round_, opened_at=now, stand_ins=stand_ins, rejections=rejections)
        state = _with_round(state, replace(round_, is_resumed=True))
    if tests := state.open_tests:
        state = _with_tests(state, replace(tests, opened_at=now))
    if state.retraining:
        state = replace(state, retraining=state.retraining.with_clock(now))
    return replace(state, started_at=now, returned_at=-math.inf, failure=None, timeout_changes=())


def _move_deadlines(state: State, event: events.DeadlinesMoved) -> State:
    by = event.seconds
    if round_ := state.open_round:
        stand_ins = {name: at + by for name, at in round_.stand_ins.items()}
        moved = replace(round_, opened_at=round_.opened_at + by, stand_ins=stand_ins)
        if masking := round_.masking:
            moved = replace(moved, masking=replace(masking, opened_at=masking.opened_at + by))
        state = _with_round(state, moved)
    if tests := state.open_tests:
        state = _with_tests(state, replace(tests, opened_at=tests.opened_at + by))
    if state.retraining:
        state = replace(state, retraining=state.retraining.with_clock(moved=by))
    returned_at = event.at if by >= _LONG_ABSENCE_SECONDS else state.returned_at + by
    state = replace(state, timeout_changes=tuple((at + by, c) for at, c in state.timeout_changes))
    return replace(state, started_at=state.started_at + by, returned_at=returned_at)


def _amend(state: State, event: events.AmendingEvent) -> State:
    entry = functools.partial(
        Amendment, at=utc(event.at), phase=state.phase_reached, round=len(state.rounds)
    )
    match event:
        case events.ClientRevoked(name=name):
            made, state = entry(revoked=name), replace(state, revoked=state.revoked | {name})
        case events.ClientReadmitted(name=name):
            made, state = entry(readmitted=name), replace(state, revoked=state.revoked - {name})
        case events.SettingsAmended():
            try:
                settings = amended(state.settings, event.values)
            except InputError as error:
                raise ValueError(f"no run can have this amendment: {error}") from None
            old, new = amendable_values(state.settings), amendable_values(settings)
            keys = (key for key in new if key in event.values)
            made = entry(changes=tuple(Change(key=k, before=old[k], after=new[k]) for k in keys))
            timed = ((event.at, change) for change in made.changes if change.key in TIMEOUTS)
            state = replace(
                state, amended_settings=settings, timeout_changes=(*state.timeout_changes, *timed)
            )
    return replace(state, amendments=(*state.amendments, made))


def _marking_open_round(state: State) -> State:
    """Notes on a round that takes diffs how the amendments may keep a client from sending one."""
    if not (state.amendments and (round_ := state.open_round) and round_.stage == "training"):
        return state
    agreed = state.charter.settings.federation.round_timeout
    least = min(round_.cut_timeout or agreed, state.settings.federation.round_timeout)
    cut, shut_out = least if least < agreed else None, round_.shut_out | state.revoked
    return _with_round(state, replace(round_, shut_out=shut_out, cut_timeout=cut))


def _accept(state: State, event: events.DiffAccepted) -> State:
    if event.round == AUDITION:
        return _with_client(state, replace(state.clients[event.name], audition=event.diff))
    round_ = state.rounds[event.round - 1]
    return _with_round(state, replace(round_, diffs={**round_.diffs, event.name: event.diff}))


def _reject(state: State, event: events.DiffRejected) -> State:
    if event.round == AUDITION:
        client = replace(state.clients[event.name], audition_rejection=event.reason)
        return _with_client(state, client)
    round_ = state.rounds[event.round - 1]
    rejections = {**round_.rejections, event.name: event.reason}
    is_unmasking = round_.masking and round_.masking.stage in ("signature", "unmasking")
    if round_.stage != "training" or is_unmasking or event.name in state.revoked:
        round_ = replace(round_, late=round_.late | {event.name})
    return _with_round(state, replace(round_, rejections=rejections))


def _exclude(state: State, event: events.DiffExcluded) -> State:
    round_ = state.rounds[-1]
    diffs = dict(round_.diffs)
    excluded = {**round_.excluded, event.name: diffs.pop(event.name)}
    rejections = {**round_.rejections, event.name: event.reason}
    return _with_round(
        state, replace(round_, diffs=diffs, excluded=excluded, rejections=rejections)
    )


def _take_sums(state: State, event: events.SumsReceived) -> State:
    if event.round == AUDITION:
        return _with_client(state, replace(state.clients[event.name], alone=event.sums))
    if not (tests := state.open_tests):
        raise ValueError(f"{event.name} sends sums, and no evaluation is open")
    return _with_tests(state, replace(tests, answers={**tests.answers, event.name: event.sums}))


def _close_tests(state: State, event: events.EvaluationClosed) -> State:
    if not (tests := state.open_tests):
        raise ValueError("an evaluation closes, and none is open")
    if not tests.is_final:
        duration = (state.rounds[-1].duration or 0) + event.at - tests.opened_at
        state = _with_round(state, replace(state.rounds[-1], duration=duration))
    closed = replace(tests, is_open=False, value=event.value, comparable=event.comparable)
    return _with_tests(state, closed)


def _retraining(state: State) -> Retraining:
    if not state.retraining:
        raise ValueError("an event of the retraining comes before it has opened")
    return state.retraining


def _with_tests(state: State, tests: SiteTests) -> State:
    if tests.is_final:
        return replace(state, final_tests=tests)
    return _with_round(state, replace(state.rounds[-1], tests=tests))


def _with_client(state: State, client: Client) -> State:
    return replace(state, clients={**state.clients, client.name: client})


def _with_round(state: State, round_: Round) -> State:
    rounds = (*state.rounds[: round_.number - 1], round_, *state.rounds[round_.number :])
    return replace(state, rounds=rounds)
