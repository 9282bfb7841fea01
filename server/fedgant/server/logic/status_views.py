"""Narrowing a status to what one caller has asked for, and may see."""

from fedgant.common.documents.status import ClientStatus, RoundSites, RoundStatus, RunStatus
from fedgant.server.logic.alerts import alerts_for_member
from fedgant.server.logic.site_losses import in_order, losses_in
from fedgant.server.logic.state import State
from fedgant.server.logic.status import ignored_pushes, shown_round

_NOT_FOR_OTHERS = dict.fromkeys(
    ("device", "images_per_second", "task_progress", "last_contact", "train_loss")
)


def one_round(status: RunStatus, state: State, number: int) -> RunStatus:
    """Only this round, with all its names. `status` may be brief."""
    status = status.only_round(number)
    if not status.rounds:
        return status
    round_ = state.rounds[number - 1]
    losses = {"train_loss": in_order(losses_in(state, round_))}
    return status.model_copy(
        update={
            "rounds": (shown_round(state, round_),),
            "round_sites": (status.round_sites[0].model_copy(update=losses),),
            "ignored": tuple(ignored_pushes(state, only_round=number)),
            "brief": False,
        }
    )


def with_site(status: RunStatus, state: State, name: str) -> RunStatus:
    """Puts one site's figures back into the rounds that have too many sites to list."""

    def with_loss(sites: RoundSites) -> RoundSites:
        own = {} if sites.train_loss else losses_in(state, state.rounds[sites.round - 1], name)
        return sites.model_copy(update={"train_loss": own}) if own else sites

    def with_test(round_: RoundStatus) -> RoundStatus:
        tests = state.rounds[round_.round - 1].tests
        sums = tests.answers.get(name) if tests and not round_.held_out_by_site else None
        if not sums or sums.value is None or not state.settings.privacy.show_class_counts:
            return round_
        return round_.model_copy(update={"held_out_by_site": {name: sums.value}})

    return status.model_copy(
        update={
            "rounds": tuple(map(with_test, status.rounds)),
            "round_sites": tuple(map(with_loss, status.round_sites)),
        }
    )


def for_others(client: ClientStatus) -> ClientStatus:
    return client.model_copy(update=_NOT_FOR_OTHERS)


def for_member(status: RunStatus, name: str) -> RunStatus:
    """What a client's invite is shown. With no `name`, what all of them are."""

    def of_round(sites: RoundSites) -> RoundSites:
        own = {name: sites.train_loss[name]} if name in sites.train_loss else {}
        return sites.model_copy(update={"train_loss": own, "spread": None})

    status = status.model_copy(
        update={
            "view": "member",
            "viewer": name,
            "clients": tuple(c if c.name == name else for_others(c) for c in status.clients),
            "round_sites": tuple(map(of_round, status.round_sites)) if name else (),
        }
    )
    return status.model_copy(update={"alerts": alerts_for_member(status)})
