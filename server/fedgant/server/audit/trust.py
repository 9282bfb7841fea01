"""The inputs of a payout that nothing here could confirm, which rest on the coordinator's word."""

from collections.abc import Iterable, Iterator, Sequence, Set

from fedgant.common.documents.receipt import Receipt
from fedgant.common.names import natural_order
from fedgant.common.text import counted, listed
from fedgant.server.audit.receipts import diffs_without_receipt, retraining_without_receipt
from fedgant.server.audit.rerun import Rerun
from fedgant.server.audit.verify import Verified
from fedgant.server.free_riders.checks import credit_of
from fedgant.server.free_riders.copying import copying_of
from fedgant.server.logic.events import AUDITION
from fedgant.server.logic.retraining import due_coalitions
from fedgant.server.logic.retraining_state import clients_of
from fedgant.server.logic.state import State

_MOST_CLIENTS = 20


def taken_on_trust(
    verified: Verified, rerun: Rerun | None, receipts: Sequence[Receipt]
) -> list[str]:
    """Words each such input. The list is empty for a run without scores."""
    retrains, stated = verified.record.scoring.retrains, verified.record.stated
    if not (verified.logits or retrains or (stated and stated.valuation)):
        return []
    state = verified.record.state
    names = sorted(state.clients, key=natural_order)
    # The holder of a receipt must find its own lines, however many clients there are.
    holders = {receipt.name for receipt in receipts}
    others = [name for name in names if name not in holders and any(_lost_credit(state, name, ()))]
    measured = _retraining_on_trust(verified, rerun) if retrains else images_on_trust(rerun)
    lines = [*_hidden(verified), *measured, *_without_receipts(names, holders)]
    for name in (name for name in names if name in holders or name in others[:_MOST_CLIENTS]):
        own = [receipt for receipt in receipts if receipt.name == name]
        lines += [*_lost_credit(state, name, own), *_missing_from_receipts(state, name, own)]
    if rest := others[_MOST_CLIENTS:]:
        lines.append(f"Why {counted(len(rest), 'more client')} lost credit, as their flags say.")
    lines.append(
        "That the joint model was made from the diffs, and that each credited diff was real work. "
        "They were masked, so nobody could check that."
        if state.settings.privacy.secure_aggregation
        else "That the joint model was made from the diffs, and that each credited diff passed the "
        "checks for faked work. The diffs are not kept."
    )
    if state.total_rounds < state.settings.federation.rounds:
        lines.append(f"That the run had to end after round {state.total_rounds}.")
    if state.amendments:
        lines.append(
            f"That the operator had cause for {counted(len(state.amendments), 'amendment')}."
        )
    if state.kept_round != state.rounds_done and not retrains:
        lines.append(f"That round {state.kept_round} made the best model, which steered GANT.")
    if verified.record.scoring.weigh_by_count and not retrains:
        lines.append("That each client holds as many images as it said, which weighs its votes.")
    return lines


def _hidden(verified: Verified) -> Iterator[str]:
    if not verified.record.stated:
        return
    evidence = "the sites' reports" if verified.record.scoring.retrains else "the logits"
    yield (
        "What each member was found to add: its share before its credit and the terms, its range, "
        "its values and the warnings on them. These decide the shares, so false ones could give "
        f"any payout. They follow from {evidence}, which would show class counts and are left "
        "out. Have an auditor verify the coordinator's folder with every receipt."
    )
    if verified.record.state.balanced_weights:
        yield "That the class weights follow from the clients' counts."


def images_on_trust(rerun: Rerun | None) -> Iterator[str]:
    if not rerun:
        yield (
            "The test images, and each model's answers on them (its logits). These decide the "
            "shares, so a false set could give any payout."
        )
    elif not rerun.is_regenerated:
        yield (
            "The test images, which cannot be generated again here. Well-chosen ones could move "
            "much of the budget."
        )
    elif rerun.retrained:
        yield (
            "The generator of the test images, which gives other shares when it is trained again "
            f"here. {rerun.retrained}. Another machine's rounding can do that, and so can a "
            "forger. `fedgant score` gives all the shares as they come out here."
        )


def _retraining_on_trust(verified: Verified, rerun: Rerun | None) -> Iterator[str]:
    yield (
        "That each retrained model was trained by the coalition on record. The sites tested them "
        "without those names, so swapped ones could give any payout."
    )
    yield "That each site's reports are true to its images, which only that site has seen."
    if verified.record.generated and not rerun:
        yield "The retrained models' figures on generated images, by which the reports are audited."
    yield "That no client copied into its coalitions without a flag. Their diffs are not kept."
    yield from gaps_in_retraining(verified.record.state)


def gaps_in_retraining(state: State) -> Iterator[str]:
    """Words whatever was planned and not measured, since leaving out a part can move money."""
    assert state.retraining
    bundles, everyone = state.retraining.bundles, {*state.retrained_clients()}
    members, folds = state.retraining.members, range(state.settings.scoring.folds)
    if away := {name for bundle in bundles for name in everyone - bundle.clients}:
        yield f"That {listed(sorted(away, key=natural_order))} missed a part of the retraining."
    if not state.retraining.tested:
        yield "That no retrained model could be tested."
    elif untrained := sum(len(due_coalitions(state, fold, everyone)) for fold in folds):
        yield f"That {counted(untrained, 'planned coalition')} had to be left out."
    if dropped := sum(bundle.is_dropped for bundle in bundles):
        yield f"That {counted(dropped, 'bundle')} of retrained models had to be dropped."
    diverged = sum(
        slot not in bundle.slots and bundle.missed.isdisjoint(clients_of(mask, members))
        for bundle in bundles
        for slot, mask in enumerate(bundle.coalitions)
    )
    if diverged:
        yield f"That the training of {counted(diverged, 'coalition')} diverged."


def _without_receipts(names: Sequence[str], holders: Set[str]) -> Iterator[str]:
    if not holders:
        yield "The settings and the budget, since no --receipt was given."
    if lacking := [name for name in names if name not in holders]:
        yield (
            "That these clients joined, with these numbers of images, sent what is on record, and "
            f"got this same report. Their receipts were not given: "
            f"{listed(lacking, _MOST_CLIENTS)}."
        )


def _lost_credit(state: State, name: str, own: Sequence[Receipt]) -> Iterator[str]:
    """What has cost a client money, where the record's word is all that says so."""
    client, retrains = state.clients[name], state.settings.scoring.retrains
    if not (state.has_solos(name) if retrains else client.has_auditioned):
        what = "solo model" if retrains else "audition"
        yield f"That {name} came too late to be scored, or that its {what} was unusable."
        return
    if copying_of(state, name):
        yield f"The coordinator's measurements that show {name} to have copied in the retraining."
    if retrains and client.rounds_before:
        yield f"That {name} joined only after round {client.rounds_before} had begun."
    missed = [r for r in state.rounds if name in r.picked and name not in r.diffs]
    barred = {r.number for r in missed if name in r.shut_out and r.was_missed_by(name)}
    if barred:
        yield f"That {name} had to be shut out of {_rounds(sorted(barred))}."
    asked = {number for receipt in own for number in receipt.sent}
    sent = {number for receipt in own for number, files in receipt.sent.items() if files}
    unaware = [r.number for r in missed if name in r.stand_ins and r.number not in asked]
    if unaware:
        aside = " Its receipt has no such request." if own else ""
        yield f"That {name} was called to stand in for {_rounds(unaware)}, and did not.{aside}"
    if enormous := [r.number for r in missed if name in r.excluded]:
        yield f"That the diff of {name} was enormous in {_rounds(enormous)}."
    if rest := [r.number for r in missed if r.number not in {*unaware, *enormous, *barred}]:
        tried = sorted(sent.intersection(rest))
        aside = f" Its receipt says that it sent one in {_rounds(tried)}." if tried else ""
        yield f"That no usable diff of {name} arrived in time in {_rounds(rest)}.{aside}"
    credit = credit_of(state, name)
    if refused := credit.picked - len(missed) - credit.credited:
        yield f"That the diff of {name} was all zero or faked in {counted(refused, 'round')}."


def _missing_from_receipts(state: State, name: str, own: Sequence[Receipt]) -> Iterator[str]:
    if not own:
        return
    client, rounds = state.clients[name], diffs_without_receipt(state, name, own)
    is_missing = {
        "number of images": not any(receipt.samples or receipt.histogram for receipt in own),
        "samples or summary": client.evidence and not any(r.evidence_sha256 for r in own),
        "audition": AUDITION in rounds,
    }
    parts = [part for part, is_so in is_missing.items() if is_so]
    if rounds := [number for number in rounds if number != AUDITION]:
        parts.append(f"diff in {_rounds(rounds)}")
    if parts := parts + retraining_without_receipt(state, name, own):
        yield f"What the receipt of {name} does not cover: its {listed(parts)}."


def _rounds(numbers: Iterable[int]) -> str:
    words = [str(number) for number in numbers]
    return f"{'round' if len(words) == 1 else 'rounds'} {listed(words, 10)}"
