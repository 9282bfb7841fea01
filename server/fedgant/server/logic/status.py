"""A run's state as the status that people and programs read."""

from collections.abc import Iterator
from itertools import islice

from fedgant.common.documents.status import (
    MOST_NAMES_IN_BRIEF,
    AuditionStage,
    ClientStatus,
    IgnoredPush,
    Progress,
    Rejection,
    RoundSites,
    RoundStatus,
    RunStatus,
    Spread,
)
from fedgant.common.names import natural_order
from fedgant.common.text import utc
from fedgant.server.logic import retraining, site_losses, time_left
from fedgant.server.logic.alerts import find_alerts
from fedgant.server.logic.attendance import UNKNOWN, Attendance
from fedgant.server.logic.events import AUDITION, StoredSums
from fedgant.server.logic.observations import UNOBSERVED, Contact, Observations
from fedgant.server.logic.rounds import Step, is_evaluation_due, next_step
from fedgant.server.logic.state import Client, Round, State
from fedgant.server.logic.tasks import is_unscored, owes_audition, owes_counts, owes_solo
from fedgant.server.logic.waiting import Wait

_MOST_IGNORED_IN_BRIEF = 100


class History:
    """The rounds' part of one status after another. Each round that is over is worked out once."""

    def __init__(self, brief: bool = False) -> None:
        self.brief = brief
        self.rounds: list[RoundStatus] = []
        self.sites: list[RoundSites] = []
        self.losses: dict[str, float] = {}
        """Each site's, from the latest finished round that has one."""
        self.far: dict[str, site_losses.Far] = {}
        """The sites for which that loss was far from the others'."""
        self._finished = 0

    def catch_up(self, state: State) -> None:
        # Only the last round can change, or be dropped.
        kept = max(min(len(self.rounds), len(state.rounds)) - 1, 0)
        del self.rounds[kept:], self.sites[kept:]
        for round_ in state.rounds[kept:]:
            shown, losses = shown_round(state, round_), site_losses.losses_in(state, round_)
            self.rounds.append(_in_brief(shown) if self.brief else shown)
            self.sites.append(round_sites(shown, losses))
            if self._finished < round_.number <= state.rounds_done:
                self._finished = round_.number
                self.losses |= losses
                self.far = {name: kind for name, kind in self.far.items() if name not in losses}
                # In round 1, a site with many images is simply further ahead.
                if round_.number > 1:
                    self.far |= site_losses.far_from_the_others(losses, state.charter.plan.images)


def run_status(
    state: State,
    now: float,
    attendance: Attendance = UNKNOWN,
    observed: Observations = UNOBSERVED,
    history: History | None = None,
) -> RunStatus:
    """A run's status, as its operator sees it. The `history` decides whether it is brief."""
    step, history = (
        next_step(state, now, attendance := attendance.under(state)),
        history or History(),
    )
    history.catch_up(state)
    wait = step if isinstance(step, Wait) and not observed.wait else None
    awaited = tuple(sorted(wait.names, key=natural_order)) if wait else ()
    is_best_kept = state.settings.evaluation.keep == "best"
    final_sums = state.final_sums()
    is_being_scored = state.phase == "scoring" and not retraining.is_unfinished(state)
    progress = (
        observed.scoring if is_being_scored else _progress(state, now, wait, attendance, observed)
    )
    seconds_left = progress.seconds_left if progress else None
    follows = time_left.what_follows(state, progress) if progress else ""
    status = RunStatus(
        run_id=state.charter.plan.run_id,
        phase=state.phase,
        waiting_for=observed.wait or _waiting_for(state, step),
        deadline=utc(wait.until) if wait else None,
        error=state.failure,
        total_clients=state.settings.federation.clients,
        metric=state.settings.evaluation.metric,
        total_rounds=state.total_rounds,
        progress=progress,
        clients=tuple(
            _client_status(
                state,
                state.clients[name],
                attendance,
                final_sums.get(name),
                observed.contacts.get(name),
                history.losses.get(name),
            )
            for name in sorted(state.clients, key=natural_order)
        ),
        rounds=tuple(history.rounds),
        round_sites=tuple(history.sites),
        contributions=state.scores.contributions if state.scores else (),
        notes=state.scores.notes if state.scores else (),
        ignored=tuple(ignored_pushes(state, history.brief)),
        kept_round=(is_best_kept and state.kept_round) or None,
        warnings=state.scores.warnings if state.scores else (),
        currency=state.settings.scoring.currency,
        method=state.settings.scoring.method,
        awaited=awaited,
        awaited_to=wait.duty if wait else "",
        seconds_left=seconds_left,
        seconds_left_omits="" if seconds_left is None else follows,
        may_end_sooner=state.phase == "training" and bool(state.settings.federation.patience),
        losses_hidden_by=site_losses.hidden_by(state.settings.privacy),
        view="full",
        brief=history.brief,
        amendments=state.amendments,
    )
    deadline = wait.until if wait else None
    alerts = find_alerts(status, state, now, deadline, attendance, observed, history.far)
    return status.model_copy(update={"alerts": alerts})


def shown_round(state: State, round_: Round) -> RoundStatus:
    """A round as the status has it, which is not always as the coordinator's own log does."""
    changes: dict[str, object] = {}
    if round_.number == len(state.rounds) and is_evaluating(state):
        # A stage of its own would make the status unreadable to earlier releases.
        changes["state"] = "aggregating"
    if not state.settings.privacy.show_class_counts:
        # Each figure on the clients' images goes, as in report/hidden_counts.py.
        changes |= dict.fromkeys(("train_loss", "client_accuracy", "held_out"))
        changes["held_out_by_site"] = {}
    return round_status(state, round_).model_copy(update=changes)


def _in_brief(round_: RoundStatus) -> RoundStatus:
    empty: dict[str, object] = {"picked": (), "reported": (), "held_out_by_site": {}}
    long = (key for key in empty if len(getattr(round_, key)) > MOST_NAMES_IN_BRIEF)
    return round_.model_copy(update={key: empty[key] for key in long})


def round_sites(round_: RoundStatus, losses: dict[str, float]) -> RoundSites:
    return RoundSites(
        round=round_.round,
        picked=len(round_.picked),
        reported=len(round_.reported),
        train_loss=site_losses.in_order(losses) if len(losses) <= MOST_NAMES_IN_BRIEF else {},
        spread=Spread.of(losses),
        held_out_spread=Spread.of(round_.held_out_by_site),
    )


def is_evaluating(state: State) -> bool:
    """Whether the latest round's figures still wait for the clients' tests."""
    is_open = bool(state.open_tests and not state.open_tests.is_final)
    return state.phase in ("training", "scoring") and (is_open or is_evaluation_due(state))


def round_status(state: State, round_: Round) -> RoundStatus:
    sums = round_.tests.sums if round_.tests else {}
    values = ((name, sums[name].value) for name in sorted(sums, key=natural_order))
    return RoundStatus(
        round=round_.number,
        state=round_.stage,
        picked=tuple(sorted(round_.picked, key=natural_order)),
        reported=tuple(sorted(round_.diffs, key=natural_order)),
        rejected=tuple(Rejection(name=n, reason=r) for n, r in sorted(round_.rejections.items())),
        train_loss=state.train_loss(round_),
        client_accuracy=state.client_accuracy(round_),
        duration=round_.duration,
        bytes_up=sum(diff.size for diff in round_.diffs.values()),
        bytes_down=round_.bytes_down,
        held_out=round_.tests.value if round_.tests else None,
        held_out_by_site={name: value for name, value in values if value is not None},
        **(round_.evaluation or {}),
    )


def ignored_pushes(
    state: State, brief: bool = False, only_round: int | None = None
) -> Iterator[IgnoredPush]:
    for client in () if only_round else state.clients.values():
        if client.audition_rejection:
            yield IgnoredPush(name=client.name, round=AUDITION, reason=client.audition_rejection)
        if client.solo_rejection:
            reason = f"its solo model was rejected: {client.solo_rejection}"
            yield IgnoredPush(name=client.name, round=AUDITION, reason=reason)
    skipped = max(len(state.ignored) - _MOST_IGNORED_IN_BRIEF, 0) if brief else 0
    for (name, number, _), reason in islice(state.ignored.items(), skipped, None):
        if only_round in (None, number):
            yield IgnoredPush(name=name, round=number, reason=reason)


def _waiting_for(state: State, step: Step | None) -> str:
    if step is None:
        return ""
    if isinstance(step, Wait):
        return step.reason
    if state.open_tests or is_evaluating(state):
        return "the clients' tests to be pooled"
    if state.phase == "scoring" and retraining.is_unfinished(state):
        return "the next step of the retraining"
    if state.phase == "scoring":
        return "the scores" if state.settings.scoring.enabled else "the results to be written"
    if state.open_round:
        return f"round {state.open_round.number} to be aggregated"
    return "the next round to start"


def _progress(
    state: State, now: float, wait: Wait | None, attendance: Attendance, observed: Observations
) -> Progress | None:
    federation = state.settings.federation
    if state.phase == "joining":
        duties = owes_counts, owes_audition, owes_solo
        ready = sum(not any(owes(state, name) for owes in duties) for name in state.clients)
        return Progress(label="Clients ready", done=ready, total=federation.clients)
    if state.phase != "training":
        return retraining.progress(state) if state.phase == "scoring" else None
    seconds_left = time_left.rounds_left(state, now, wait, attendance, observed)
    return Progress(
        label="Rounds", done=state.rounds_done, total=state.total_rounds, seconds_left=seconds_left
    )


def _client_status(
    state: State,
    client: Client,
    attendance: Attendance,
    joint: StoredSums | None,
    contact: Contact | None,
    loss: float | None,
) -> ClientStatus:
    is_shown, doing = (
        state.settings.privacy.show_class_counts,
        _doing(state, client.name, attendance, contact),
    )
    histogram = client.histogram if is_shown else None
    return ClientStatus(
        name=client.name,
        samples=client.samples,
        classes=sum(count > 0 for count in histogram) if histogram else None,
        connected=None if attendance.connected is None else attendance.is_connected(client.name),
        revoked=attendance.is_revoked(client.name),
        audition=_audition_stage(state, client) if state.settings.scoring.has_auditions else None,
        alone=client.alone.value if client.alone and client.audition and is_shown else None,
        joint=joint.value if joint and is_shown else None,
        solo=_solo_stage(state, client) if state.settings.scoring.retrains else None,
        state=doing,
        device=contact.device if contact else None,
        images_per_second=contact.images_per_second if contact else None,
        task_progress=contact.progress if contact and contact.state == doing else None,
        last_contact=utc(contact.at) if contact else None,
        train_loss=loss,
    )


def _doing(state: State, name: str, attendance: Attendance, contact: Contact | None) -> str:
    if attendance.is_revoked(name):
        return "revoked"
    if name in state.collected:
        return "finished"
    if attendance.is_away(name):
        return "away"
    return contact.state if contact and not state.failure else ""


def _solo_stage(state: State, client: Client) -> AuditionStage:
    if state.has_solos(client.name):
        return "done"
    if client.solo_rejection:
        return "rejected"
    return "missed" if is_unscored(state, client.name) else "pending"


def _audition_stage(state: State, client: Client) -> AuditionStage:
    if client.has_auditioned:
        return "done"
    if client.audition_rejection:
        return "rejected"
    return "missed" if state.rounds else "pending"
