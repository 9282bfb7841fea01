"""What each client should be doing, and so which of its pushes can count."""

from dataclasses import dataclass, replace
from typing import Literal

from fedgant.common.masking.rules import STAGES
from fedgant.server.logic.events import AUDITION
from fedgant.server.logic.retraining_state import Bundle
from fedgant.server.logic.state import State


@dataclass(frozen=True)
class Task:
    """What a client is to do next."""

    kind: Literal[
        "WAIT",
        "AUDITION",
        "TRAIN",
        "COLLECT",
        "ABANDON",
        "COUNT",
        "EVALUATE",
        "SOLO",
        "RETRAIN",
        "TEST",
    ]
    round: int = 0
    model: str = ""
    reason: str = ""
    class_weights: tuple[float, ...] = ()
    final: bool = False
    fold: int = 0
    bundle: int = 0
    slots: tuple[int, ...] = ()
    start: str = ""
    max_epochs: int = 0
    counted_round: int = 0
    best_counted_round: int = 0
    corrected: bool = False
    masking_stage: str = ""
    masking_restarts: int = 0


@dataclass(frozen=True)
class Verdict:
    """The coordinator's answer to something that a client has sent."""

    outcome: Literal["ACCEPTED", "DUPLICATE", "STALE", "REJECTED"]
    reason: str = ""


ACCEPTED = Verdict("ACCEPTED")
DUPLICATE = Verdict("DUPLICATE")


def auditions_are_open(state: State) -> bool:
    return state.phase == "joining" and state.settings.scoring.has_auditions


def owes_audition(state: State, name: str) -> bool:
    client = state.clients[name]
    return auditions_are_open(state) and not (client.has_auditioned or client.audition_rejection)


def owes_counts(state: State, name: str) -> bool:
    client = state.clients[name]
    return state.awaits_counts and client.histogram is None and not client.withholds_evidence


def owes_solo(state: State, name: str) -> bool:
    """Solo models are due before round 1. One who missed that gets a turn after the rounds."""
    if not state.settings.scoring.retrains or state.has_solos(name) or is_unscored(state, name):
        return False
    return state.phase == "joining" or state.retraining is not None


def is_unscored(state: State, name: str) -> bool:
    """Whether it is settled that this client gets no score, in a run that has scores."""
    client = state.clients[name]
    if state.settings.scoring.retrains:
        is_settled = state.retraining and (state.retraining.members or state.retraining.is_over)
        had_no_round = client.rounds_before >= state.total_rounds
        return bool(client.solo_rejection or is_settled or had_no_round) and not state.has_solos(
            name
        )
    is_too_late = bool(state.rounds or client.audition_rejection)
    return state.settings.scoring.enabled and is_too_late and not client.has_auditioned


def task_for(state: State, name: str) -> Task:
    if state.failure:
        return Task("ABANDON", reason=state.failure)
    # A site may have to fit its local layers to a model that it tests or saves.
    to_fit = state.balanced_weights if state.settings.training.local_layers else ()
    if state.phase == "done":
        counted = _counted_round(state, name, state.kept_round)
        return Task("COLLECT", model=state.final_model, class_weights=to_fit, counted_round=counted)
    if state.awaits_counts:
        return Task("COUNT" if owes_counts(state, name) else "WAIT")
    weights = state.training_weights
    if owes_audition(state, name):
        # By the terms, so that all auditions are equally long, whenever their clients come.
        most = state.charter.settings.max_audition_epochs
        return Task("AUDITION", AUDITION, state.model, class_weights=weights, max_epochs=most)
    start = state.charter.initial_model
    if owes_solo(state, name):
        fold = min({*range(state.settings.scoring.folds)} - state.clients[name].solos.keys())
        return Task("SOLO", model=start, class_weights=weights, fold=fold)
    if (bundle := state.open_bundle) and bundle.awaits(name):
        task = Task("TEST", model=bundle.file, fold=bundle.fold, bundle=bundle.number, start=start)
        to_count = state.balanced_weights if state.charter.plan.fold_models else ()
        task = replace(task, class_weights=to_fit or to_count)
        if bundle.is_training:
            task = replace(
                task, kind="RETRAIN", round=round_of(state, bundle), class_weights=weights
            )
        return replace(task, slots=bundle.slots_of(name))
    if (round_ := state.open_round) and round_.awaits(name):
        task = Task("TRAIN", round_.number, state.model, _exclusion(state, name), weights)
        task = replace(task, corrected=name in state.variates)
        if masking := round_.masking:
            task = replace(task, masking_stage=masking.stage, masking_restarts=masking.restarts)
        if state.settings.training.local_layers and state.settings.evaluation.keep == "best":
            task = replace(task, best_counted_round=_counted_round(state, name, state.kept_round))
        return replace(task, counted_round=_counted_round(state, name, state.rounds_done))
    if (tests := state.open_tests) and tests.awaits(name):
        task = Task("EVALUATE", tests.round, state.model_of(tests.round), final=tests.is_final)
        counted = _counted_round(state, name, tests.round)
        return replace(task, class_weights=to_fit, counted_round=counted)
    return Task("WAIT")


def _counted_round(state: State, name: str, up_to: int) -> int:
    """The last round so far in which the client's diff counted, if it needs to know, or else 0."""
    if not state.settings.carries_tensors:
        return 0
    return next((n for n in range(up_to, 0, -1) if name in state.rounds[n - 1].diffs), 0)


def round_of(state: State, bundle: Bundle) -> int:
    return state.bundle_rounds - bundle.rounds_left + 1


def _exclusion(state: State, name: str) -> str:
    """Why the client's diff of the previous round was excluded, or an empty string.

    The client was told that the diff was accepted, so it has to be told of this too.
    """
    before = state.rounds[-2:-1]
    return before[0].rejections.get(name, "") if before and name in before[0].excluded else ""


def screen_diff(state: State, name: str, round_number: int, base_model: str) -> Verdict | None:
    """Why this diff cannot count, whatever it holds. None if it can."""
    if name in state.revoked:
        return Verdict("STALE", "the operator had shut it out")
    client = state.clients[name]
    if round_number == AUDITION:
        rejection = client.audition_rejection
        verdict = screen_evidence(state, name, already_held=client.audition is not None)
        if state.awaits_counts:
            return Verdict("STALE", "the class weights are not settled")
    elif round_number > len(state.rounds):
        return Verdict("STALE", f"round {round_number} has not started")
    else:
        round_ = state.rounds[round_number - 1]
        rejection, verdict = round_.rejections.get(name), None
        if name in round_.diffs:
            verdict = DUPLICATE
        elif name not in round_.picked:
            verdict = Verdict("STALE", f"it was not picked for round {round_number}")
        elif round_.stage != "training" or state.failure:
            verdict = Verdict("STALE", f"it arrived after round {round_number} had closed")
        elif round_.masking and not rejection:
            verdict = screen_masking(state, name, round_number, "diff")
    if not verdict and rejection:
        return Verdict("REJECTED", rejection)
    if not verdict and base_model != state.model:
        return Verdict("REJECTED", "it was trained from another model than this round's")
    return verdict


def screen_masking(state: State, name: str, round_number: int, stage: str) -> Verdict | None:
    """The same for an answer to a stage of secure aggregation."""
    task = task_for(state, name)
    if stage and (task.round, task.masking_stage) == (round_number, stage):
        return None
    masking = 0 < round_number <= len(state.rounds) and state.rounds[round_number - 1].masking
    if masking and stage in STAGES and name in masking.files(stage):
        return DUPLICATE
    return Verdict("STALE", f"that stage of round {round_number} is not open to it")


def screen_evidence(
    state: State, name: str, already_held: bool, kind: str | None = None
) -> Verdict | None:
    """The verdict on evidence that cannot count, whatever it holds. None if it can.

    `kind` is the scoring.evidence that it belongs to, if it belongs to only one.
    """
    if already_held:
        return DUPLICATE
    if not auditions_are_open(state):
        return Verdict("STALE", "auditions are not open")
    if choice := state.clients[name].choice:
        is_chosen = kind in (None, choice.evidence)
        return None if is_chosen else Verdict("REJECTED", f"the client joined to send {choice}")
    if kind not in (None, wanted := state.settings.scoring.evidence):
        return Verdict("REJECTED", f"this run's scoring.evidence is {wanted}")
    return None


def screen_histogram(state: State, name: str) -> Verdict | None:
    """The verdict on class counts that cannot count, whatever they are. None if they can."""
    if owes_counts(state, name) and not state.settings.scoring.has_auditions:
        return None
    return screen_evidence(state, name, state.clients[name].histogram is not None, "samples")


def screen_sums(state: State, name: str, round_number: int, is_final: bool) -> Verdict | None:
    """The verdict on sums that cannot count, whatever they hold. None if they can."""
    client, tests = state.clients[name], state.latest_tests
    if not client.evaluates:
        return Verdict("REJECTED", "the client joined with no held-out images")
    if round_number == AUDITION:
        return screen_evidence(state, name, already_held=client.alone is not None)
    if tests and (tests.round, tests.is_final) == (round_number, is_final):
        if name in tests.answers:
            return DUPLICATE
        if state.open_tests and tests.awaits(name):
            return None
    return Verdict("STALE", f"the evaluation of round {round_number} is not open to it")


def screen_retraining(state: State, name: str, task: Task) -> Verdict | None:
    """The verdict on an answer to this task that cannot count, whatever it holds, or else None."""
    if task.kind not in ("SOLO", "RETRAIN", "TEST"):
        return Verdict("REJECTED", "it answers no task of the retraining")
    if task == task_for(state, name):
        return None
    bundles = state.retraining.bundles if state.retraining else ()
    if task.kind == "SOLO":
        is_held = task.fold in state.clients[name].solos
    elif 0 < task.bundle <= len(bundles):
        bundle = bundles[task.bundle - 1]
        is_past = task.kind == "RETRAIN" and task.round < round_of(state, bundle)
        is_held = name in (bundle.clients if is_past else bundle.files)
    else:
        is_held = False
    return DUPLICATE if is_held else Verdict("STALE", "that step is not open to it")


def is_unanswered(state: State, name: str, round_number: int) -> bool:
    """Whether this diff was asked for, and has no answer on record yet."""
    if round_number == AUDITION:
        return owes_audition(state, name) and state.clients[name].audition is None
    if round_number > len(state.rounds):
        return False
    round_ = state.rounds[round_number - 1]
    if round_.masking and round_.masking.stage in ("keys", "shares"):
        return False
    return name in round_.picked and name not in round_.diffs and name not in round_.rejections
