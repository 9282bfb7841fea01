"""Checks of the scoring settings against the others, for a config that a user gives.

A stored run is read without them, so a later release may tighten one.
"""

import math
from collections.abc import Iterator

from fedgant.common.config.settings import MAX_COALITIONS, Settings
from fedgant.common.text import counted, listed

MAX_RETRAINED_CLIENTS = 200
"""Every client tests every coalition's model, so the work grows with the square of their number."""
_ALL_COALITIONS_UP_TO = MAX_COALITIONS.bit_length()


def problems_with(settings: Settings) -> Iterator[str]:
    scoring, members = settings.scoring, settings.expected_members
    if not scoring.enabled:
        return
    if scoring.max_share and round(scoring.max_share * members, 9) < 1:
        yield (
            f"scoring.max_share: {counted(members, 'member')} at {scoring.max_share * 100:g}% each "
            f"cannot share the whole budget; give at least {math.ceil(1e4 / members) / 100:g}%, or "
            "check federation.clients"
        )
    yield from _problems_with_algorithms(settings)
    if scoring.retrains and settings.federation.clients > MAX_RETRAINED_CLIENTS:
        yield (
            f"scoring.method: retraining takes at most {MAX_RETRAINED_CLIENTS} clients, since each "
            f"tests every coalition's model; use votes for {settings.federation.clients:,}"
        )
    elif scoring.retrains and scoring.coalitions == "all" and members > _ALL_COALITIONS_UP_TO:
        yield (
            f"scoring.coalitions: all is for at most {_ALL_COALITIONS_UP_TO} members, since each "
            f"one more doubles the work; use auto or a number for {members}"
        )


def _problems_with_algorithms(settings: Settings) -> Iterator[str]:
    """Local layers rule the votes out and others retraining, so each fix depends on the rest."""
    scoring, training, unretrained = settings.scoring, settings.training, {}
    if not settings.federation.server_optimizer.is_fedavg:
        unretrained["federation.server_optimizer"] = (
            "retraining cannot score it, since its check for copies would take shares from honest "
            "clients"
        )
    if training.scaffold:
        unretrained["training.scaffold"] = (
            "retraining trains its coalitions by FedAvg, so it would not measure this run"
        )
    instead = "use scoring.method: votes"
    if training.local_layers:
        instead = "leave out scoring.method for a run with no shares"
    elif not scoring.has_auditions:
        instead += " with a scoring.evidence other than none"
    if scoring.retrains:
        yield from (f"{key}: {why}; leave it out, or {instead}" for key, why in unretrained.items())
    if training.local_layers and scoring.has_auditions:
        for_shares = " and, for shares, scoring.method: retraining"
        for_shares += f" in place of {listed(unretrained)}" if unretrained else ""
        yield (
            "training.local_layers: the votes and GANT run each client's whole model at the "
            "coordinator, which never gets these layers; set scoring.evidence: none"
            + ("" if scoring.retrains else for_shares)
        )


def warnings_about(settings: Settings) -> Iterator[str]:
    scoring = settings.scoring
    unused = ("weigh_by_count", "cross_check") if scoring.retrains else ("folds", "coalitions")
    changed = scoring.model_dump(include={*unused}, exclude_defaults=True)
    if keys := [f"scoring.{key}" for key in changed]:
        yield (
            f"This run does not use {listed(keys)}, which only scoring.method: "
            f"{'votes' if scoring.retrains else 'retraining'} does."
        )
    if scoring.enabled and settings.expected_members == 1 < settings.federation.clients:
        yield (
            "scoring.owners gives all the clients one owner, so there is nothing to measure "
            "between them, and their shares follow their numbers of images."
        )
