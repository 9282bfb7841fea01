"""Matching the names of a checkpoint's tensors to those of the run's model."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from fedgant.common.errors import InputError
from fedgant.common.tensors.state_dicts import Tensors
from fedgant.common.text import listed

_WRAPPERS = ("_orig_mod", "module")
"""torch.compile and DataParallel add these, around a model or any part of it."""
_OLDER_NAMES = (
    (re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\."), r"\1\2."),
    (re.compile(r"\.mlp\.linear_1\."), ".mlp.0."),
    (re.compile(r"\.mlp\.linear_2\."), ".mlp.3."),
)
"""As in the files that torchvision publishes for DenseNet and ViT."""
_MOST_PREFIX_PARTS = 3


@dataclass(frozen=True)
class Matched:
    """A checkpoint's tensors under the model's names."""

    tensors: Tensors
    removed: str
    """The prefix that the model had in the checkpoint, such as its name in a Lightning module."""
    added: str
    """The prefix that the checkpoint's model has in the run's, as when it is the backbone."""


def match_names(given: Tensors, own: Collection[str], origin: str) -> Matched:
    """Renames tensors to suit a model. Those outside the model's part of the file are left out."""
    if all(name in given for name in own):
        return Matched(given, "", "")
    by_plain_name = {_plain(name): name for name in own}
    given = {_plain(name): tensor for name, tensor in given.items()}
    removed, added = _prefixes(given.keys(), by_plain_name.keys(), origin)
    renamed = {name: tensor for name, tensor in given.items() if name in by_plain_name}
    for name, tensor in given.items():
        if name.startswith(removed) and (removed or name not in by_plain_name):
            renamed[added + name.removeprefix(removed)] = tensor
    return Matched({by_plain_name.get(n, n): t for n, t in renamed.items()}, removed, added)


def _plain(name: str) -> str:
    for older, newer in _OLDER_NAMES:
        name = older.sub(newer, name)
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _prefixes(given: Collection[str], own: Collection[str], origin: str) -> tuple[str, str]:
    """The prefix to remove and the prefix to add that make the most names agree."""
    own_prefixes = defaultdict[str, list[str]](list)
    for added, rest in _splits(own):
        # Otherwise any layer would match any other, by its `weight`.
        if "." in rest or not added:
            own_prefixes[rest].append(added)
    votes = Counter(
        (removed, added) for removed, rest in _splits(given) for added in own_prefixes[rest]
    )
    most = max(votes.values(), default=0)
    best = sorted(pair for pair in votes if votes[pair] == most)
    if 2 * most < len(own):
        return "", ""
    if usual := [pair for pair in best if pair[0] in ("", "model.")]:
        return usual[0]
    if len(copies := dict.fromkeys(removed for removed, _ in best)) > 1:
        raise InputError(
            f"weights: {origin} holds the model more than once, under {listed(map(repr, copies))}. "
            "Save the one to start from in a file of its own."
        )
    return best[0]


def _splits(names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each way to cut each name into a short prefix and the rest."""
    for name in names:
        for parts in range(min(name.count("."), _MOST_PREFIX_PARTS) + 1):
            rest = name.split(".", parts)[-1]
            yield name.removesuffix(rest), rest
