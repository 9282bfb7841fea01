"""What a reader of the scores should be told: flags on a client, and notes on the whole."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from fedgant.common.text import listed
from fedgant.server.scoring.measurements import Findings, Logits
from fedgant.server.scoring.score import ClientScore

NO_AUDITIONS = "There are no scores, because no client completed its audition."

_THIN_CLASS = 10
# Each of these is a part of the way from guessing to always being right.
_WEAK_JOINT_MODEL = 0.4
_WEAK_AUDITIONS = 0.2
_WEAK_READING = 0.3
_TOO_EASY = 0.98
_HEAD_START = 0.15

_SUSPECT_CREDIBILITY = 0.1


def flags(client: ClientScore, findings: Findings) -> Iterator[str]:
    batch = findings.batches.get(client.name)
    if batch and batch.credibility < _SUSPECT_CREDIBILITY:
        yield (
            "Its shared samples do not look like what it trained on: its audition model "
            "recognises other clients' samples, but theirs do little better than guess on its. "
            f"They weigh {batch.credibility:.1%} as much as others in the test set. Nothing is "
            "deducted."
        )


def notes(
    clients: Sequence[ClientScore], marks: Logits, findings: Findings, classes: Sequence[str]
) -> Iterator[str]:
    if all(client.share is None for client in clients):
        yield (
            "There are no shares: no client both beat chance on the generated test set and had a "
            "round credited. The joint model or the auditions need more training."
        )
    else:
        yield from _weaknesses(clients, marks, findings)
    yield from _head_start(findings, marks)
    held = [any(parts) for parts in zip(*(c.class_fractions or () for c in clients), strict=True)]
    # A noisy histogram hides a small class, so with summaries any class may be held.
    yield from _gaps([is_held or findings.is_private for is_held in held], marks, classes)


def _weaknesses(clients: Sequence[ClientScore], marks: Logits, findings: Findings) -> Iterator[str]:
    chance = 1 / len(marks.asked.unique())
    accuracies = [client.audition_accuracy or 0 for client in clients]
    if _skill(findings.joint_accuracy, chance) < _WEAK_JOINT_MODEL:
        evidence = "summaries' mean images" if findings.is_private else "shared samples"
        yield (
            f"The joint model is too weak for these shares to be trusted: it recognises only "
            f"{findings.joint_accuracy:.0%} of the {evidence}. Train for more rounds, or on more "
            "or cleaner data, before paying by them."
        )
    # The joint model has trained on the shared samples, but an audition has not seen the others'.
    elif (
        findings.batches
        and fmean(b.reads_others for b in findings.batches.values()) < _WEAK_READING
    ):
        yield (
            "The models are too weak for these shares to be trusted: on average, the auditions do "
            "little better than guess on other clients' samples. Use more data, or a better model."
        )
    if len(clients) < 2:
        return
    intervals = [client.share_interval for client in clients if client.share_interval]
    # Clients with few classes each are weak alone, but not together.
    best = max(*accuracies, chance + sum(client.shapley or 0 for client in clients))
    if _skill(best, chance) < _WEAK_AUDITIONS:
        yield (
            f"The generated test set is too weak to tell the clients apart: alone or together, "
            f"the auditions get at most {best:.0%} of it right, and guessing gets {chance:.0%}. "
            "Do not pay by these shares."
        )
    elif _skill(min(accuracies), chance) > _TOO_EASY:
        yield (
            "The generated test set is too easy to tell the clients apart: every audition gets "
            f"at least {min(accuracies):.0%} of it right."
        )
    elif max(low for low, _ in intervals) <= min(high for _, high in intervals):
        yield (
            "The generated test set does not tell the clients apart: all their intervals overlap. "
            "An equal split fits it as well as these shares do."
        )


def _head_start(findings: Findings, marks: Logits) -> Iterator[str]:
    chance = 1 / len(marks.asked.unique())
    if findings.head_start and _skill(findings.head_start, chance) > _HEAD_START:
        yield (
            "The starting weights already know this task: before any training, they give a test "
            f"image's class a probability of {findings.head_start:.0%} on average, and guessing "
            f"gives {chance:.0%}. Every audition inherits that, so the shares are too even, and "
            "say little about what each client's data adds. Before paying by them, run again from "
            "weights that were not trained on these classes."
        )


def _gaps(held: Sequence[bool], marks: Logits, classes: Sequence[str]) -> Iterator[str]:
    def thin(sizes: Sequence[int]) -> dict[str, str]:
        rows = zip(classes, sizes, held, strict=True)
        return {name: f"{name} ({n})" for name, n, is_held in rows if is_held and n < _THIN_CLASS}

    missing = thin(marks.sizes(marks.asked))
    if missing:
        names = listed(missing.values(), len(held))
        yield (
            f"The generated test set has few or no images of {names}, so clients that hold those "
            "classes may be undervalued."
        )
    if unseen := [text for n, text in thin(marks.sizes(marks.labels)).items() if n not in missing]:
        yield (
            f"The joint model labels few or no generated images as {listed(unseen, len(held))}, so "
            "`gant` may undervalue clients that hold those classes."
        )


def _skill(accuracy: float, chance: float) -> float:
    return (accuracy - chance) / (1 - chance) if chance < 1 else 0
