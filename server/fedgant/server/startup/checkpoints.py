"""Finding the weights in a checkpoint file, without running any code that it names.

Training frameworks save Python objects beside the weights, such as a script's arguments. PyTorch's
restricted loader refuses those, so it is given an inert stand-in for each, and none is imported.
"""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from fedgant.common.errors import InputError
from fedgant.common.tensors.state_dicts import Tensors
from fedgant.common.text import listed

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "network")
"""Where a checkpoint has several sets of weights, the first of these keys is the model's."""
_MOST_NESTING = 3
_MOST_LAYERS, _LONGEST_NAME = 100_000, 1000
"""These end the walk through a saved model that contains itself."""
_DICT_CLASSES = re.compile("dict|cfgnode|munch", re.IGNORECASE)
_ADVICE = "Give a .safetensors file, or one written by torch.save(model.state_dict(), path)."


class _StandIn:
    """Takes the place of any object, and only keeps the state that it was saved with."""

    state: object = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _DictStandIn:
    """Takes the place of a kind of dict, since the loader sets items in plain ones only."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_checkpoint(path: Path) -> tuple[Tensors, str]:
    """A file's weights, and the dotted key that they are under, which is empty at the top."""
    found = dict(_sets_of_weights(_load(path), ()))
    if not found:
        raise InputError(f"weights: {path} holds no state dict. {_ADVICE}")
    usual = [keys for key in _USUAL_KEYS for keys in found if keys[-1:] == (key,)]
    if not usual and len(found) > 1:
        raise InputError(
            f"weights: {path} holds several sets of weights, under "
            f"{listed('.'.join(keys) or 'no key' for keys in found)}. Save the one to start from "
            "in a file of its own."
        )
    keys = min(usual or found, key=len)
    return found[keys], ".".join(keys)


def _load(path: Path) -> object:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        is_zip = zipfile.is_zipfile(path)
        objects = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        stand_ins: list[Any] = [
            (_DictStandIn if _DICT_CLASSES.search(name.rpartition(".")[2]) else _StandIn, name)
            for name in objects
        ]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True)
    except PermissionError:
        raise
    # The loader's errors for a file of another kind have many types.
    except Exception as error:
        raise InputError(f"weights: {path} {_why_unreadable(path, error)}. {_ADVICE}") from None


def _why_unreadable(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "is only a Git LFS pointer, whose content `git lfs pull` fetches"
    if "torchscript" in str(error).lower():
        return "is a TorchScript program, and no code is loaded from a checkpoint"
    is_pickle = re.match(rb"\x80[\x02-\x05]", start) or zipfile.is_zipfile(path)
    if is_pickle and isinstance(error, pickle.UnpicklingError):
        return "has a Python object or a pickle protocol that cannot be read safely"
    return "is damaged, cut short or not a PyTorch checkpoint"


def _sets_of_weights(
    content: object, keys: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Tensors]]:
    """Each state dict or saved model within `content`, with the keys that lead to it."""
    if isinstance(content, _StandIn):
        content = _weights_of_saved_model(content)
    if not isinstance(content, Mapping):
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    tensors = {name: value.detach() for name, value in named.items() if isinstance(value, Tensor)}
    # A loss, or the state of a random generator, is a tensor too.
    if any(tensor.ndim > 1 or "." in name for name, tensor in tensors.items()):
        yield keys, tensors
    if len(keys) < _MOST_NESTING:
        for key, value in named.items():
            if "optim" not in key.lower() and not key.endswith("_extra_state"):
                yield from _sets_of_weights(value, (*keys, key))


def _weights_of_saved_model(model: _StandIn) -> dict[str, object]:
    """The state dict of a model that was saved whole, by torch.save(model, path)."""
    weights: dict[str, object] = {}
    layers: list[tuple[str, object]] = [("", model)]
    for prefix, layer in layers:
        if len(layers) > _MOST_LAYERS or len(prefix) > _LONGEST_NAME:
            return {}
        state: Any = getattr(layer, "state", None)
        match state:
            case {"_parameters": {**own}, "_buffers": {**buffers}, "_modules": {**inner}}:
                unsaved = state.get("_non_persistent_buffers_set", ())
                weights |= {
                    f"{prefix}{n}": t for n, t in (own | buffers).items() if n not in unsaved
                }
                layers += [(f"{prefix}{name}.", child) for name, child in inner.items()]
    return weights
