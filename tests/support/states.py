"""Run states, built from events, for the tests of the round logic."""

import functools

from fedgant.common.config.settings import WITH_SUMMARIES, Settings
from fedgant.common.plan import ImageSpec, Plan
from fedgant.server.logic import events
from fedgant.server.logic.state import Charter, State
from fedgant.server.logic.transitions import apply


def plan_for(settings, **changes):
    plan = Plan(
        run_id="run",
        seed=settings.seed,
        model=settings.model,
        images=ImageSpec(classes=("bag", "sneaker", "trouser"), shape=(1, 28, 28)),
        sharding=None,
        rounds=settings.federation.rounds,
        training=settings.training,
        audition=settings.audition,
        privacy=settings.privacy,
        epsilon=settings.scoring.epsilon if settings.scoring.evidence in WITH_SUMMARIES else None,
        evidence=settings.scoring.evidence,
        samples_per_client=settings.scoring.samples_per_client,
    )
    return plan.model_copy(update=changes)


def new_run(evidence="none", shard_sizes=(), compression=(), **federation):
    settings = Settings(
        federation={"clients": 3, "rounds": 2, "round_timeout": 60} | federation,
        compression=dict(compression),
        audition={"timeout": 600},
        scoring={"evidence": evidence},
    )
    charter = Charter(
        settings=settings, plan=plan_for(settings), initial_model="m0", shard_sizes=shard_sizes
    )
    return State.initial(charter)


def after(state, *history):
    return functools.reduce(apply, history, state)


def joined(name, samples=80):
    return events.ClientJoined(name=name, ticket_hash=name, samples=samples, fingerprint=name)


def pushed(name, number, norm=1.0, losses=(1.0,), accuracy=0.5):
    diff = events.Diff(
        file=f"{name}{number}",
        size=10,
        norm=norm,
        epoch_losses=losses,
        base_accuracy=accuracy,
        base_norm=10,
    )
    return events.DiffAccepted(name=name, round=number, diff=diff)


def auditioned(name, losses=(1.0,)):
    return (
        events.HistogramReceived(name=name, counts=(40, 40, 0)),
        events.SamplesReceived(name=name, file=f"{name}-samples"),
        pushed(name, events.AUDITION, losses=losses),
    )


def opened(names="abc", at=0):
    return events.RoundOpened(picked=tuple(names), at=at)


def closed(model, at=10):
    return events.RoundSealed(), events.RoundClosed(
        model=model, evaluation=None, bytes_down=0, at=at
    )


def in_round_one(**federation):
    return after(new_run(**federation), *map(joined, "abc"), opened())


def trained(losses, rounds_done=2, **federation):
    """A run whose rounds each took 10 seconds, and in which each client had its one loss."""
    state = new_run(**{"clients": len(losses), "rounds": 10} | federation)
    state = after(state, *map(joined, losses))
    for number in range(1, rounds_done + 1):
        pushes = (pushed(name, number, losses=(9, loss)) for name, loss in losses.items())
        state = after(state, opened(losses, 10 * (number - 1)), *pushes)
        state = after(state, *closed(f"m{number}", 10 * number))
    return state
