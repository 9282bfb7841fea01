"""Watching or changing the values that pass between a model's layers, as its own code runs it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn


class Place(NamedTuple):
    """The input or the output of one call of a layer, which a model may call several times."""

    layer: nn.Module
    call: int
    is_output: bool


Visit = Callable[[Place, Callable[[], Any]], Any]
"""Gives the value that a place is to have, and is passed what would compute it. An input is the
pair of the call's positional and keyword arguments."""


class StopPass(BaseException):
    """A visit raises this to leave the rest of the model out. No model's `except` catches it."""


def follow(
    model: nn.Module, x: Tensor, layers: Iterable[nn.Module], opaque: Set[nn.Module], visit: Visit
) -> object:
    """Runs the model, and visits the places of `layers`, except inside a call of an `opaque` one.

    It returns the model's output, or None if a visit has stopped it.
    """
    calls, is_inside = Counter[nn.Module](), False

    def call(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside:
            return forward(*args, **kwargs)
        calls[layer] += 1
        number, given = calls[layer], (args, kwargs)
        args, kwargs = visit(Place(layer, number, False), lambda: given)
        is_inside = layer in opaque
        try:
            return visit(Place(layer, number, True), partial(forward, *args, **kwargs))
        finally:
            is_inside = False

    with intercepted(layers, call):
        try:
            return model(x)
        except StopPass:
            return None


@contextmanager
def intercepted(layers: Iterable[nn.Module], call: Callable[..., Any]) -> Iterator[None]:
    """Sends each layer's calls to `call`, with the layer and its `forward` before the arguments.

    Unlike a hook, that can skip the layer's work, and also sees a direct call of `forward`.
    """
    replaced = {layer: (layer.forward, "forward" in vars(layer)) for layer in layers}
    for layer, (forward, _) in replaced.items():
        vars(layer)["forward"] = partial(call, layer, forward)
    try:
        yield
    finally:
        for layer, (forward, was_its_own) in replaced.items():
            if was_its_own:
                vars(layer)["forward"] = forward
            else:
                del vars(layer)["forward"]
