"""Each client's reason: two or three plain sentences on why it has its share.

`fedgant verify` accepts only words that some release has written. So released words are never
edited: a function that gives the new ones is added to `_WORDINGS`.
"""

from collections.abc import Callable, Iterator, Sequence

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.documents.report import ClientResult, Report
from fedgant.common.metrics import chosen_metric
from fedgant.common.text import listed, rounds_named
from fedgant.server.report.standing import ClassGain, Member, Standings, participation, steady

_MOST_CLASSES = 3


def reason_wordings(report: Report, settings: ScoringSettings) -> list[list[str]]:
    """For each client, every way in which a release has worded its reason, the newest last."""
    standings = Standings(report, settings)
    return [[words(standings, client) for words in _WORDINGS] for client in report.clients]


def _reason(standings: Standings, client: ClientResult) -> str:
    if not (member := standings.member_of(client)):
        return " ".join(_unscored(standings, client))
    parts = (
        _figures(standings, member),
        _classes(standings, member),
        _pay(standings, member, client),
    )
    return " ".join(filter(None, parts))


def _unscored(standings: Standings, client: ClientResult) -> Iterator[str]:
    codes = {flag.code for flag in client.flag_codes}
    if not standings.members:
        cause = "nobody could be scored in this run"
    elif standings.settings.retrains:
        cause = "it was absent when the shares were measured"
        if "solo-unusable" in codes:
            cause = "a model that it trained alone was rejected"
    elif "audition-rejected" in codes:
        cause = "the model that it trained alone was rejected"
    else:
        cause = "the model that it trained alone had not arrived when round 1 began"
    yield f"What it reaches alone and what it adds to the others are not known, because {cause}."
    if not client.share:
        yield "So it gets no share, which says nothing about how good its images are."
        return
    changes = listed(_changes_by_rounds(standings, client))
    excess = " and from what others had over the agreed limit" * standings.is_capped
    yield (
        f"It is paid only for taking part, from the {_percent(standings.settings.base)} of the "
        f"budget that is split equally{excess}{f', and that {changes}' if changes else ''}."
    )


def _figures(standings: Standings, member: Member) -> str:
    """What it reaches alone, what the others reach without it, and what all reach."""
    report, first = standings.report, member.clients[0]
    metric = chosen_metric(report.value_metric or "")
    if not standings.settings.retrains:
        opening, own = "By an estimate on generated images", "its own model"
    else:
        opening, own = "Tested on the members' images", "a model trained on its images alone"
    if len(member.clients) > 1:
        own = f"its owner {member.name}, with all its clients as one,"
    reaches = "gets {} right" if metric.is_percent else f"scores {{}} out of 1 ({metric.label})"

    def shown(value: float) -> str:
        return metric.format(steady(value))

    if member.alone is None:
        words = f"{opening}, {_it(member)} has no figure alone"
    else:
        words = f"{opening}, {own} {reaches.format(shown(member.alone))}"
    if len(standings.members) == 1:
        return f"{words}."
    without, together = first.value_without, report.value_together
    if without is None:
        words += f"; what the others reach without {_it(member)} could not be measured"
        return f"{words}." if together is None else f"{words}, and all reach {shown(together)}."
    words += f"; the others reach {shown(without)} without {_it(member)}"
    if together is None:
        return f"{words}."
    # Without the class counts, nothing tells whether a gap could be chance.
    is_judged = all(note.code != "class-counts-hidden" for note in report.note_codes)
    is_gap = shown(together) != shown(without)
    is_unsure = is_judged and is_gap and not standings.is_gap_clear(member)
    return f"{words} and {shown(together)} with it{', a gap that could be chance' * is_unsure}."


def _classes(standings: Standings, member: Member) -> str | None:
    """What it alone brings, and what the others already cover."""
    report = standings.report
    if len(standings.members) == 1 or not (
        member.clients[0].class_values_without and report.class_values_together
    ):
        return None
    gains, covered = standings.gains(member), standings.covered(member)
    own, shared = ([g for g in gains if g.is_its_alone == is_own] for is_own in (True, False))
    it = _it(member)
    parts = [f"{it} alone brings {_gains(own)}"] if own else []
    if shared:
        parts.append(f"{it} clearly improves {_gains(shared)}")
    if not gains and (unused := standings.recognised_by_it_alone(member)):
        names = listed(map(_quoted, unused), _MOST_CLASSES)
        parts.append(f"only {it} recognises {names}, but the group does not clearly gain from that")
    words = ", and ".join(parts) or f"{it} does not clearly improve any class"
    if len(covered) == len(report.images.classes):
        words += "; the others already cover every class"
    elif covered:
        words += f"; the others already cover {listed(map(_quoted, covered), _MOST_CLASSES)}"
    return f"{words[0].upper()}{words[1:]}."


def _gains(gains: Sequence[ClassGain]) -> str:
    best, *rest = gains
    figures = f"({best.together:.0%} recognised with it, {best.without:.0%} without)"
    names = [f"{_quoted(best.name)} {figures}", *(_quoted(gain.name) for gain in rest)]
    return listed(names, _MOST_CLASSES)


def _pay(standings: Standings, member: Member, client: ClientResult) -> str:
    """The rule that it is paid by, and all else that moved its pay."""
    if client.share is None:
        return "No shares could be given in this run, for the reason that its warnings give."
    if len(standings.members) == 1:
        rule = "Nobody else was scored, so there is no one to compare it with"
    elif standings.settings.base == 1:
        rule = "As agreed, the whole budget is split equally, whatever a member adds"
    else:
        rule = _rule(standings, member)
    changes = listed(_changes(standings, member, client), 10)
    return f"{rule}; its pay {changes}." if changes else f"{rule}."


def _rule(standings: Standings, member: Member) -> str:
    metric = chosen_metric(standings.report.value_metric or "")
    if rival := standings.rival(member):
        doubt = "" if rival.clearly_adds_more_than(member) else ", though that lead could be chance"
        return (
            "Pay follows what a member adds to the others and not its figure alone, which is why "
            f"{rival.name} gets more with {metric.format(rival.alone)} alone{doubt}"
        )
    rule = "Pay follows what a member adds when it joins a group of the others"
    if member.added <= 0:
        return f"{rule}, and {_it(member)} was not seen to add anything"
    points = steady(100 * member.added)
    if metric.is_percent:
        added = f"{points:.{1 if points >= 1 else 2}f} points"
    else:
        added = f"{member.added:.{3 if points >= 1 else 4}f}"
    where = ", mostly in smaller groups" * standings.adds_mostly_to_smaller_groups(member)
    return f"{rule}, here about {added} on average{where}"


def _changes(standings: Standings, member: Member, client: ClientResult) -> Iterator[str]:
    settings = standings.settings
    yield from _changes_by_rounds(standings, client)
    if not client.share:
        return
    if standings.is_at_cap(member):
        yield f"is set by the agreed limit of {_percent(settings.max_share or 1)} for one member"
    elif settings.base < 1:
        yield from _changes_below_the_cap(standings, member)
    if len(member.clients) > 1:
        part = steady(client.share / member.share)
        yield f"is {part:.0%} of what {member.name} gets, by its images and credited rounds"


def _changes_below_the_cap(standings: Standings, member: Member) -> Iterator[str]:
    if any(flag.code == "tests-missed" for c in member.clients for flag in c.flag_codes):
        yield "is counted cautiously for the tests that it was absent from"
    if standings.gains_by_others_cuts(member):
        yield "gains from what was cut from others"
    if direction := standings.evening(member):
        change = "raised" if direction > 0 else "lowered"
        yield f"is {change} by a move towards an equal split that allows for chance"
    if base := standings.settings.base:
        yield f"includes its part of the {_percent(base)} that is split equally"
    if standings.is_capped:
        yield "takes in some of what others had over the agreed limit"


def _changes_by_rounds(standings: Standings, client: ClientResult) -> Iterator[str]:
    # If everyone lost as much, nobody is paid less for it.
    if participation(client) >= standings.best_participation:
        return
    lost = client.uncredited_rounds
    kinds = {
        "missing": [*lost.get("missing", ())],
        "empty": [*lost.get("zero", ())],
        "faked": [*lost.get("copy", ()), *lost.get("noise", ())],
    }
    causes = [f"{kind} work in {rounds_named(n, 4)}" for kind, n in kinds.items() if n]
    for late in (flag for flag in client.flag_codes if flag.code == "joined-late"):
        causes.insert(0, f"joining after round {late.parameters['before']} had begun")
    if any(flag.code == "copied-model" for flag in client.flag_codes):
        causes.append("copying from a model that others had trained")
    change = "is cut" if participation(client) else "is cut to nothing"
    yield f"{change} for {listed(causes) or 'the rounds that it took no part in'}"


def _it(member: Member) -> str:
    """An owner's figures are not those of any one of its clients."""
    return "its owner" if len(member.clients) > 1 else "it"


def _quoted(name: str) -> str:
    return f"'{name}'"


def _percent(part: float) -> str:
    return f"{steady(100 * part):g}%"


_WORDINGS: list[Callable[[Standings, ClientResult], str]] = [_reason]
"""With the newest last."""
