"""The words for each note and flag.

`fedgant verify` accepts only words that some release has written. So a released sentence is never
edited: its new words are added to `_REWORDED`.
"""

from collections.abc import Callable, Mapping

from fedgant.common.documents.report import Notice
from fedgant.common.text import counted, listed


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


def _weak_joint_model(accuracy: float, evidence: str) -> str:
    images = "summaries' mean images" if evidence == "private" else "shared samples"
    return (
        "The joint model is too weak for these shares to be trusted: it recognises only "
        f"{accuracy:.0%} of the {images}. Train for more rounds, or on more or cleaner data, "
        "before paying by them."
    )


def _with_sizes(sizes: Mapping[str, int]) -> str:
    return listed((f"{name} ({size})" for name, size in sizes.items()), most=len(sizes))


def _from_few_samples(images: Mapping[str, int], groups: Mapping[str, int]) -> str:
    def sources(name: str) -> str:
        patients = "" if groups[name] == images[name] else f" of {counted(groups[name], 'patient')}"
        return f"{name} ({counted(images[name], 'image')}{patients})"

    # Sorted, since the order of a mapping need not survive being stored.
    names = sorted(images, key=lambda name: (groups[name], name))
    return (
        f"The generated test set rests on few shared images for {listed(map(sources, names), 10)}. "
        "The shares depend on which were picked, by far more than their intervals show. Before "
        "paying by them, add cases of those classes, or raise scoring.samples_per_client."
    )


_FLAGS: dict[str, Callable[..., str]] = {
    "audition-rejected": lambda reason: f"Not scored: its audition was rejected, because {reason}.",
    "audition-missed": lambda: "Not scored: it had not auditioned when round 1 began.",
    "audition-not-converged": lambda epochs: (
        f"Its audition did not near convergence in {counted(epochs, 'epoch')}, so its share may be "
        "off. Raise audition.epochs or audition.lr."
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
    "stopped-early": lambda last, planned, patience: (
        f"The run stopped early, after round {last} of {planned}, since its loss had not improved "
        f"for {counted(patience, 'round')}."
    ),
    "stopped-by-metric": lambda metric, last, planned, patience: (
        f"The run stopped early, after round {last} of {planned}, since its {metric} had not "
        f"improved for {counted(patience, 'round')}."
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
    "no-shares": lambda: (
        "There are no shares: no client both beat chance on the generated test set and had a "
        "round credited. The joint model or the auditions need more training."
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
    "head-start": lambda probability, chance: (
        "The starting weights already know this task: before any training, they give a test "
        f"image's class a probability of {probability:.0%} on average, and guessing gives "
        f"{chance:.0%}. Every audition inherits that, so the shares are too even, and say little "
        "about what each client's data adds. Before paying by them, run again from weights that "
        "were not trained on these classes."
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

_REWORDED: list[tuple[str, Callable[..., str]]] = []
"""Later words for a code, with the newest last."""


def wordings(notice: Notice) -> list[str]:
    """Every way in which a release has worded this warning, with the newest last."""
    later = (words for code, words in _REWORDED if code == notice.code)
    return [words(**notice.parameters) for words in (SENTENCES[notice.code], *later)]


def sentence(notice: Notice) -> str:
    return wordings(notice)[-1]
