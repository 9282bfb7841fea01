"""The words for each note and flag, and the operator's advice on them.

A note or a flag is for the members, who know no config key, command or term of machine learning.
What the operator can do about it goes in `ADVICE`.

`fedgant verify` accepts only words that some release has written. So a released sentence is never
edited: its new words are added to `_REWORDED`.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence

from fedgant.common.documents.amendment import Amendment
from fedgant.common.documents.report import Notice
from fedgant.common.text import counted, format_duration, listed, rounds_named


def _not_credited(
    picked: int, credited: int, missing: int, zero: int, copy: int, noise: int, participation: float
) -> str:
    counts = {
        "missing or rejected": missing,
        "all zero": zero,
        "a copy of earlier diffs or global steps": copy,
        "noise, apart from what earlier diffs and global steps explain": noise,
    }
    seen = listed(f"{text} in {count}" for text, count in counts.items() if count)
    penalty = " Each copy or noise also cancels a credited round." if copy or noise else ""
    return (
        f"Credited for {credited} of the {counted(picked, 'round')} that it was picked for. Its "
        f"diff was {seen}.{penalty} Its Shapley value counts at {participation:.0%}."
    )


def _rounds_not_credited(
    picked: int,
    credited: int,
    missing: int,
    zero: int,
    copy: int,
    noise: int,
    participation: float,
    in_rounds: Mapping[str, Sequence[int]],
) -> str:
    seen = {
        "missing": "was missing or rejected",
        "zero": "changed nothing",
        "copy": "was copied from earlier work",
        "noise": "was random noise",
    }
    parts = [f"{seen[k]} in {rounds_named(in_rounds[k])}" for k in seen if k in in_rounds]
    penalty = " A copy or noise is a faked round, and cancels a good one." if copy or noise else ""
    return (
        f"Credited for {credited} of the {counted(picked, 'round')} that it was picked for. Its "
        f"work {'; it '.join(parts)}.{penalty} So {participation:.0%} of its contribution counts."
    )


def _weak_joint_model(accuracy: float, evidence: str) -> str:
    images = "summaries' mean images" if evidence == "private" else "shared samples"
    return (
        "The joint model is too weak for these shares to be trusted: it recognises only "
        f"{accuracy:.0%} of the {images}. Train for more rounds, or on more or cleaner data, "
        "before paying by them."
    )


def _evidence_differs(samples: Sequence[str], private: Sequence[str], none: Sequence[str]) -> str:
    sent = {"a few images": samples, "a noisy summary": private, "nothing": none}
    parts = (f"{listed(names)} sent {what}" for what, names in sent.items() if names)
    return (
        f"For the test set, {'; '.join(parts)}. It is most like the images of those who sent most, "
        "so a client that sent less, and whose images look different, may be undervalued by more "
        "than its range shows."
    )


def _owned_clients_absent(clients: Sequence[str], alike: Mapping[str, str]) -> str:
    named = (f"{name} (is {alike[name]} meant?)" if name in alike else name for name in clients)
    return (
        f"The list of owners names {counted(len(clients), 'client')} that the run lacks: "
        f"{listed(named)}. A client that joins under another name counts as a member of its own."
    )


def _with_sizes(sizes: Mapping[str, int]) -> str:
    return listed((f"{name} ({size})" for name, size in sizes.items()), most=len(sizes))


def _fewest_first(sizes: Mapping[str, int]) -> str:
    names = sorted(sizes, key=lambda name: (sizes[name], name))
    return listed((f"{name} ({sizes[name]})" for name in names), 10)


def _sources(images: Mapping[str, int], groups: Mapping[str, int]) -> str:
    def sources(name: str) -> str:
        patients = "" if groups[name] == images[name] else f" of {counted(groups[name], 'patient')}"
        return f"{name} ({counted(images[name], 'image')}{patients})"

    # Sorted, since the order of a mapping need not survive being stored.
    return listed(map(sources, sorted(images, key=lambda name: (groups[name], name))), 10)


def _from_few_samples(images: Mapping[str, int], groups: Mapping[str, int]) -> str:
    return (
        f"The generated test set rests on few shared images for {_sources(images, groups)}. "
        "The shares depend on which were picked, by far more than their intervals show. Before "
        "paying by them, add cases of those classes, or raise scoring.samples_per_client."
    )


def _amended(first: Sequence[object], count: int) -> str:
    told = " ".join(Amendment.model_validate(one).describe() for one in first)
    rest = f" The report lists {count - len(first):,} more." if count > len(first) else ""
    return f"This run was changed after it had begun. {told}{rest}"


def _had_it_done(in_rounds: Sequence[int], parts: Sequence[float]) -> str:
    if not parts:
        return ""
    return (
        f" Had it done {'that round' if len(in_rounds) == 1 else 'those rounds'}, {parts[1]:.0%} "
        f"of its contribution would count, and not {parts[0]:.0%}. Ask the operator why before "
        "paying."
    )


def _shut_out(when: str, is_back: bool, in_rounds: Sequence[int], parts: Sequence[float]) -> str:
    back = ", and later let it back in" if is_back else ""
    missed = f" Meanwhile it missed {rounds_named(in_rounds)}." if in_rounds else ""
    return f"The operator shut it out {when}{back}.{missed}{_had_it_done(in_rounds, parts)}"


def _cut(agreed: float, least: float) -> str:
    return f"from {format_duration(agreed)} to as little as {format_duration(least)}"


_SHORTENED = {
    "start": "It was not ready for round 1, and the operator had cut the time to join",
    "retraining": "It missed some of the work that measures the shares, and the operator had cut "
    "the time for a round",
}

_COPIED = {
    "joint": "When groups of members trained again, its work held more of the joint model",
    "others": "When groups of members trained again, its work held more of other members' models",
    "solo": "The models that it was to train alone held more of the joint model",
}

_FLAGS: dict[str, Callable[..., str]] = {
    "audition-rejected": lambda reason: f"Not scored: its audition was rejected, because {reason}.",
    "audition-missed": lambda: "Not scored: it had not auditioned when round 1 began.",
    "audition-not-converged": lambda epochs: (
        f"Its audition did not near convergence in {counted(epochs, 'epoch')}, so its share may be "
        "off. Raise audition.epochs or audition.lr."
    ),
    "audition-too-long": lambda epochs, asked: (
        f"It trained its own model for {epochs:,} passes over its images, where {asked:,} was the "
        "limit and others kept to it. That can raise its share. Nothing is deducted for this."
    ),
    "solo-unusable": lambda reason: (
        f"Not scored: a model that it trained alone was rejected, because {reason}."
    ),
    "solo-missed": lambda: "Not scored: the models that it was to train alone never arrived.",
    "solo-late": lambda: (
        "It trained its own models only after it had seen the joint one, so they could be copies. "
        "Nothing is deducted for this."
    ),
    "copied-model": lambda source, kept: (
        f"{_COPIED[source]} than training on its own images explains, which makes it look more "
        f"useful than it is. So {kept:.0%} of its contribution counts."
    ),
    "joined-late": lambda before, rounds: (
        f"It joined after {rounds_named(range(1, before + 1))} had begun, so its contribution "
        f"counts for {rounds - before} of the {counted(rounds, 'round')}."
    ),
    "shut-out": _shut_out,
    "missed-shortened-rounds": lambda agreed, least, in_rounds, parts: (
        f"It missed {rounds_named(in_rounds)}, for which the operator had cut the time "
        f"{_cut(agreed, least)}.{_had_it_done(in_rounds, parts)}"
    ),
    "missed-shortened-step": lambda step, agreed, least: (
        f"{_SHORTENED[step]} {_cut(agreed, least)}. Ask the operator why before paying."
    ),
    "tests-missed": lambda: (
        "It was absent for some of the tests that measure the shares. What could not be measured "
        "about it is counted cautiously, and its range is wider."
    ),
    "tests-disagree": lambda is_audited: (
        "The test results that it sent disagree, by far more than chance, with the other members' "
        + (
            "and with the generated test set. "
            if is_audited
            else "results. There was no generated test set to check them by. "
        )
        + "So they were left out, and its share rests on the others' tests. Its labels may be "
        "wrong, its images very unusual, or its results false. Find out which before paying."
    ),
    "rounds-not-credited": _not_credited,
    "weight-capped": lambda samples, least, cap: (
        f"Its {samples:,} images weighed as little as {least:,.0f} in FedAvg, which caps a count "
        f"at {cap} times the median and at federation.max_weight. Nothing is deducted for this."
    ),
    "same-images": lambda others: (
        f"It joined with the very same images as {listed(others)}. Each is paid in full, so check "
        "that they are not one owner."
    ),
    "samples-unlike-data": lambda weight: (
        "Its shared samples do not look like what it trained on: its audition model recognises "
        "other clients' samples, but theirs do little better than guess on its. They weigh "
        f"{weight:.1%} as much as others in the test set. Nothing is deducted."
    ),
}

_NOTES: dict[str, Callable[..., str]] = {
    "unofficial": lambda: (
        "This result is unofficial: it was not made with the scoring settings and method that the "
        "clients joined under."
    ),
    "amended": _amended,
    "retrained-as-planned": lambda planned, rounds: (
        f"The shares were measured by training for the planned {counted(planned, 'round')}, and "
        f"the joint model had {rounds:,}."
    ),
    "stopped-early": lambda last, planned, patience: (
        f"The run stopped early, after round {last} of {planned}, since its loss had not improved "
        f"for {counted(patience, 'round')}."
    ),
    "stopped-by-metric": lambda metric, last, planned, patience: (
        f"The run stopped early, after round {last} of {planned}, since its {metric} had not "
        f"improved for {counted(patience, 'round')}."
    ),
    "local-layers": lambda: (
        "Each client kept some layers to itself, so it has a model of its own, and each figure on "
        "its images is of that one. The coordinator has only the shared layers, which are not a "
        "whole model."
    ),
    "shares-of-shared-layers": lambda: (
        "The shares pay for the shared layers alone. Each client fitted its own layers to every "
        "model that it tested for them, even to the untrained one."
    ),
    "stopped-by-operator": lambda last, planned: (
        f"The operator stopped the run after round {last} of {planned}."
    ),
    "large-diffs-kept": lambda client, rounds, ratio: (
        f"In {counted(rounds, 'round')}, the diff of {client} was over {ratio:g} times the size of "
        "the others, and was kept. That is usual for a client with far more images or epochs. "
        "Otherwise, check it."
    ),
    "no-auditions": lambda: "There are no scores, because no client completed its audition.",
    "nothing-retrained": lambda: (
        "There are no shares, because no client was there to test the retrained models."
    ),
    "nothing-measured": lambda: (
        "There are no shares, because no trained model could be compared with the starting one. "
        "Either too few test results arrived, or the clients' images could not serve as a test: "
        "they were all of one class, all of one patient, or all the same picture."
    ),
    "shares-under-noise": lambda: (
        "For privacy, each member trained only alone, and a group's model is the average of its "
        "members' own. The training and the tests both have noise in them. The ranges allow for "
        "that. With few images, a member's own figures may be off by 10 points or more. A member "
        "that sent false test results may go unnoticed."
    ),
    "votes-under-noise": lambda: (
        "For privacy, the members' own models and the summaries behind the generated test images "
        "both have noise in them. Unless each member has many images, such shares are often no "
        "nearer to the truth than an equal split. Go by the ranges."
    ),
    "unlike-classes": lambda: (
        "Do not pay by these shares. The members seem to hold different classes, and then an "
        "average of their own models says little about what they would train together. A member "
        "with classes of its own may get far too little."
    ),
    "shares-swamped": lambda: (
        "The noise that protects privacy swamps the tests: fewer than two classes have enough "
        "images to stand out from it. So the split is equal, and says nothing about what each "
        "member adds."
    ),
    "classes-swamped": lambda classes: (
        f"The noise that protects privacy hides the few images of {listed(map(repr, classes), 10)}"
        ", if there are any. What a member adds there does not count, and the ranges do not allow "
        "for that."
    ),
    "few-test-images": lambda sizes: (
        f"There were few test images of {_fewest_first(sizes)}. A few cases then move the shares, "
        "and the ranges may not show all of that."
    ),
    "coalitions-estimated": lambda measured: (
        f"Models were trained and tested for {counted(measured, 'group')} of members. What the "
        "other groups would reach was estimated from those, and the ranges allow for that."
    ),
    "no-clear-gain": lambda: (
        "The tests do not clearly show that any member improves on the starting model. So the "
        "shares were moved towards an equal split, and say little about what each one adds."
    ),
    "differences-unclear": lambda: (
        "The tests cannot tell the members apart: their differences are about as large as chance "
        "would make them. So the shares were moved towards an equal split."
    ),
    "no-test-images": lambda members: (
        f"No model was tested on images of {listed(members, 10)}. What only those images teach "
        "does not count, and the ranges do not allow for that."
    ),
    "too-few-testers": lambda: (
        "Fewer than three members tested the models, which is too few to check one's test results "
        "against the others'. The shares take those results largely on trust."
    ),
    "own-tests-unconfirmed": lambda members: (
        f"Part of what {listed(members, 10)} {'gets' if len(members) == 1 else 'get'} rests on "
        "images of a kind that no other member holds, so no other member's tests can confirm it."
    ),
    "retraining-cut-short": lambda: (
        "The operator ended the retraining early, so the shares rest on fewer measurements than "
        "were agreed."
    ),
    "no-shares": lambda: (
        "There are no shares: no client both beat chance on the generated test set and had a "
        "round credited. The joint model or the auditions need more training."
    ),
    "base-only": lambda base: (
        f"Only the base is paid, which is {base * 100:g}% of the budget. The rest is left over, "
        "because no member that did the work was measured to add anything."
    ),
    "shares-capped": lambda cap, members: (
        f"The agreed limit of {cap * 100:g}% for one member applies to {listed(members, 10)}. What "
        "was over it has gone to the other members, in proportion to their shares."
    ),
    "excess-not-earned": lambda members: (
        "Every member that was measured to add something is at the limit, so the rest of the "
        f"budget has gone to {listed(members, 10)}, for taking part."
    ),
    "cap-not-met": lambda cap, members: (
        f"The agreed limit of {cap * 100:g}% for one member cannot be kept, because only "
        f"{counted(members, 'member')} can be paid. The payouts are equal and over the limit, so "
        "that they add up. Before paying, agree whether to hold back what is over it."
    ),
    "no-evidence": lambda: (
        "Nothing could be measured: the test set is made from shared samples or private summaries, "
        "and no client that could be scored sent either."
    ),
    "evidence-differs": _evidence_differs,
    "owned-clients-absent": _owned_clients_absent,
    "owner-named-as-client": lambda names: (
        f"An owner has the same name as a client that is not listed as its own: {listed(names)}. "
        "The two count as separate members."
    ),
    "short-auditions": lambda short, clients: (
        "Do not pay by these shares. They rest on models that the clients trained alone, and for "
        f"{short:,} of the {clients:,} that training ended before the model had learned much. So "
        "they may say more about how far each got than about what its images are worth."
    ),
    "gains-too-high": lambda: (
        "The models that clients trained alone were stopped before they had learned much, so the "
        "joint model's gains over them are too high."
    ),
    "weak-joint-model": _weak_joint_model,
    "weak-auditions": lambda: (
        "The models are too weak for these shares to be trusted: on average, the auditions do "
        "little better than guess on other clients' samples. Use more data, or a better model."
    ),
    "test-set-too-weak": lambda best, chance: (
        "The generated test set is too weak to tell the clients apart: alone or together, the "
        f"auditions get at most {best:.0%} of it right, and guessing gets {chance:.0%}. Do not pay "
        "by these shares."
    ),
    "test-set-too-easy": lambda worst: (
        "The generated test set is too easy to tell the clients apart: every audition gets at "
        f"least {worst:.0%} of it right."
    ),
    "intervals-overlap": lambda: (
        "The generated test set does not tell the clients apart: all their intervals overlap. An "
        "equal split fits it as well as these shares do."
    ),
    "shares-evened": lambda moved: (
        "The test could not tell the members apart with confidence, so their shares were moved "
        f"{moved:.0%} of the way to an equal split."
    ),
    "shares-rough": lambda reach: (
        "These shares are rough estimates. Before any agreed terms, a member's true share may on "
        f"average lie {100 * reach:.1f} percentage points to either side of its estimate."
    ),
    "head-start": lambda probability, chance: (
        "The starting weights already know this task: before any training, they give a test "
        f"image's class a probability of {probability:.0%} on average, and guessing gives "
        f"{chance:.0%}. Every audition inherits that, so the shares are too even, and say little "
        "about what each client's data adds. Before paying by them, run again from weights that "
        "were not trained on these classes."
    ),
    "some-classes-thin": lambda: (
        "Some classes had few cases to test on, or none. A few cases then move the shares, and the "
        "ranges may not show all of that. Only the coordinator is told which classes."
    ),
    "class-counts-hidden": lambda: (
        "As agreed, this report shows no member's class counts, nor any figure of one member by "
        "class. The tests behind the shares would show them too, so members cannot check what "
        "each was found to add. An auditor can, in the coordinator's folder."
    ),
    "classes-not-generated": lambda sizes: (
        f"The generated test set has few or no images of {_with_sizes(sizes)}, so clients that "
        "hold those classes may be undervalued."
    ),
    "classes-from-few-samples": _from_few_samples,
    "rare-classes": lambda parts: (
        f"Few of the clients' images are {listed(f'{n} ({parts[n]:.1%})' for n in sorted(parts))}. "
        "With so rare a class, a few cases decide the shares, and in benchmarks they were often "
        "further from the truth than an equal split. Their intervals do not show that. Do not pay "
        "by them."
    ),
    "classes-not-recognised": lambda sizes: (
        f"The joint model labels few or no generated images as {_with_sizes(sizes)}, so `gant` may "
        "undervalue clients that hold those classes."
    ),
}

SENTENCES = _FLAGS | _NOTES

_SECOND_WORDS: dict[str, Callable[..., str]] = {
    "audition-rejected": lambda reason: (
        f"Not scored: the model that it trained alone was rejected, because {reason}."
    ),
    "audition-missed": lambda: (
        "Not scored: the model that it trained alone had not arrived when round 1 began."
    ),
    "audition-not-converged": lambda epochs: (
        "The model that it trained alone was still improving when that training ended, so its "
        "share may be off."
    ),
    "rounds-not-credited": _rounds_not_credited,
    "weight-capped": lambda samples, least, cap, in_rounds: (
        f"Its {samples:,} images weighed as little as {least:,.0f} in {rounds_named(in_rounds)}, "
        "so that no client outweighs the rest in the joint model. Nothing is deducted for this."
    ),
    "samples-unlike-data": lambda weight: (
        "Its shared samples do not look like what it trained on: its own model recognises other "
        "clients' samples, but theirs do little better than guess on its. They weigh "
        f"{weight:.1%} as much as others in the test. Nothing is deducted."
    ),
    "large-diffs-kept": lambda client, rounds, ratio, in_rounds: (
        f"In {rounds_named(in_rounds)}, the work of {client} changed the model over {ratio:g} "
        "times as much as the others' did, and was kept. That is usual for a client with far more "
        "images."
    ),
    "no-auditions": lambda: "There are no shares, because no client sent a model of its own.",
    "no-shares": lambda: (
        "There are no shares: no client both added to the others and had a round credited."
    ),
    "weak-joint-model": lambda accuracy, evidence: (
        "The joint model is too weak for these shares to be trusted: it recognises only "
        f"{accuracy:.0%} of the "
        + ("summaries' mean images." if evidence == "private" else "shared samples.")
    ),
    "weak-auditions": lambda: (
        "The models are too weak for these shares to be trusted: on average, a client's own model "
        "does little better than guess on other clients' samples."
    ),
    "test-set-too-weak": lambda best, chance: (
        "The generated test set is too weak to tell the clients apart: alone or together, their "
        f"own models get at most {best:.0%} of it right, and guessing gets {chance:.0%}. Do not "
        "pay by these shares."
    ),
    "test-set-too-easy": lambda worst: (
        "The generated test set is too easy to tell the clients apart: every client's own model "
        f"gets at least {worst:.0%} of it right."
    ),
    "head-start": lambda probability, chance: (
        "The starting weights already know this task: before any training, the model gives the "
        f"right answer a chance of {probability:.0%}, where guessing gives {chance:.0%}. Every "
        "client's own model inherits that, so the shares are too even, and say little about what "
        "each client's images add."
    ),
    "classes-from-few-samples": lambda images, groups: (
        f"The generated test set rests on few shared images for {_sources(images, groups)}. The "
        "shares depend much on which were picked."
    ),
    "classes-not-recognised": lambda sizes: (
        f"The joint model labels few or no generated images as {_with_sizes(sizes)}, so the GANT "
        "score may undervalue clients that hold those classes."
    ),
}
"""For the codes whose first words were written for the operator, or named no round."""

ADVICE: dict[str, tuple[str, ...]] = {
    "audition-not-converged": (
        "To let the auditions converge, raise audition.epochs or audition.lr.",
    ),
    "audition-too-long": (
        "A client whose audition was too long needs a newer fedgant. Or give audition.epochs a "
        "number, which every release keeps to.",
    ),
    "short-auditions": (
        "For shares to pay by, run again with a higher audition.epochs or audition.lr, or with "
        "scoring.method: retraining. By default an audition is only as long as a client's part in "
        "the rounds.",
    ),
    "gains-too-high": (
        "For a fair figure of what a client reaches alone, raise audition.epochs or audition.lr.",
    ),
    "weight-capped": (
        "FedAvg caps a client's count of images at a multiple of the median, and at "
        "federation.max_weight. Check that a capped client's count is true.",
    ),
    "same-images": ("Clients that have one owner belong in scoring.owners.",),
    "no-evidence": ("scoring.method: retraining gives shares without samples or summaries.",),
    "evidence-differs": (
        "Where sites send different evidence, scoring.method: retraining is fairer, since it tests "
        "on every site's own images.",
    ),
    "owned-clients-absent": ("Each name in scoring.owners must match a client's exactly.",),
    "owner-named-as-client": (
        "If a client belongs to the owner of its name, list it there in scoring.owners.",
    ),
    "large-diffs-kept": (
        "Check a client whose diffs are above federation.max_norm_ratio, unless it has far more "
        "images or epochs than the others.",
    ),
    "no-shares": ("With no shares, the joint model or the clients' own need more training.",),
    "weak-joint-model": (
        "For a stronger joint model, raise federation.rounds, or train on more or cleaner data.",
    ),
    "weak-auditions": ("For stronger auditions, use more data or a better model.",),
    "tests-disagree": (
        "Where a client's test results were left out, have it check its labels and class order, "
        "and compare its images with the others'.",
    ),
    "no-clear-gain": (
        "If the models learnt too little, raise federation.rounds or check the data. If the "
        "starting model was already as good, there is nothing new to pay for.",
    ),
    "votes-under-noise": (
        "Under privacy.epsilon, scoring.method: retraining usually gives narrower ranges.",
    ),
    "unlike-classes": (
        "For shares among members with different classes, score a run without privacy.epsilon.",
    ),
    "shares-swamped": (
        "For shares under privacy.epsilon, add images of the rare classes, or raise that setting.",
    ),
    "shares-evened": (
        "To measure the shares that the votes cannot tell apart, run with scoring.method: "
        "retraining.",
    ),
    "shares-rough": (
        "For narrower intervals than the votes can give, run with scoring.method: retraining.",
    ),
    "test-set-too-easy": (
        "To test on the sites' own images, and not on generated ones, run with scoring.method: "
        "retraining.",
    ),
    "head-start": (
        "Run again from weights that were not trained on these classes, or with scoring.method: "
        "retraining, which pays for what is new.",
    ),
    "classes-from-few-samples": (
        "For a class with few shared images, add cases of it, or raise scoring.samples_per_client.",
    ),
}
"""What the operator can do about a code. It is shown once, away from the warning, so it must make
sense alone. To reword it, add the new words after the old."""

_REWORDED: list[tuple[str, Callable[..., str]]] = []
"""Later words for a code, with the newest last."""


def wordings(notice: Notice) -> list[str]:
    """Every way in which a release has worded this warning, with the newest last.

    Words apply only if they take its parameters, since a later method may give it more.
    """
    later = [*_SECOND_WORDS.items(), *_REWORDED]
    return [
        words(**notice.parameters)
        for words in (SENTENCES[notice.code], *(w for code, w in later if code == notice.code))
        if _takes(words, notice)
    ]


def _takes(words: Callable[..., str], notice: Notice) -> bool:
    try:
        inspect.signature(words).bind(**notice.parameters)
    except TypeError:
        return False
    return True


def sentence(notice: Notice) -> str:
    return wordings(notice)[-1]


def advice_on(notices: Iterable[Notice]) -> list[tuple[str, ...]]:
    """The advice on these warnings, once each and in every wording, with the newest last."""
    return [ADVICE[code] for code in dict.fromkeys(n.code for n in notices) if code in ADVICE]
