"""Cutting a model into a frozen backbone and a head, so that the backbone need run only once.

The cut is a place between two layers, and the values there are an image's features. The head is
the model's own `forward`, in which the frozen layers before the cut are skipped and the features
are put in at the cut. So it needs no knowledge of the model's library, and no tracing of its code.

A skipped layer returns a stand-in: what it gave for images of NaN. Whatever reaches the logits
from the images by another way than the cut therefore shows as NaN, whatever the weights are.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fedgant.common.errors import is_out_of_memory
from fedgant.common.models.devices import seed_generators
from fedgant.common.models.interception import Place, StopPass, follow, intercepted
from fedgant.common.models.outputs import ROUNDING_IN_16_BITS

ReadLogits = Callable[[object], Tensor]

PROOF_IMAGES = 4
_STAND_IN_IMAGES = 2
"""Each pass of the proof has another number of images, so that the head cannot rely on one."""
_LEAST_WORK = 0.5
"""The part of a model's work that its backbone must do. Below it, little time would be saved."""
_ROUNDING = 5e-3
"""A GPU's convolutions keep three digits, and round otherwise in a batch of another size."""


class NoCutError(Exception):
    """A model's features cannot be kept. The message says why, as a clause."""


@dataclass
class _Survey:
    """What a pass through the model shows, up to the first layer or value that is trained."""

    frozen_layers: Set[nn.Module]
    work: dict[Place, float] = field(default_factory=dict)
    """For each place in order, the part of the model's multiplications that come before it."""
    first_called: dict[nn.Module, int] = field(default_factory=dict)
    """For each layer, the number of places before its first call."""
    last: nn.Module | None = None
    """The layer at which the frozen part ends."""


class Cut:
    """A model's two halves. Features have a row for each image, whatever their shape at the cut."""

    def __init__(
        self,
        model: nn.Module,
        frozen: Set[str],
        survey: _Survey,
        place: Place,
        stand_ins: Mapping[Place, Any],
    ) -> None:
        self._model, self._place, self._frozen_layers = model, place, survey.frozen_layers
        places = list(survey.work)
        self._blank: Tensor = pytree.tree_leaves(stand_ins[places[0]])[0]
        before = places[: places.index(place) + 1]
        self._skipped = {p: stand_ins[p] for p in before if p.is_output}
        self._layers = {place.layer, *(p.layer for p in self._skipped)}
        self._parts = {
            number: (leaf.shape[1:], leaf.dtype)
            for number, leaf in enumerate(pytree.tree_leaves(stand_ins[place]))
            if isinstance(leaf, Tensor) and bool(leaf.isnan().any())
        }
        self._sizes = [math.prod(shape) for shape, _ in self._parts.values()]
        self.values = sum(self._sizes)
        """In the features of one image."""
        dtypes = (dtype for _, dtype in self._parts.values())
        self.dtype = functools.reduce(torch.promote_types, dtypes, torch.bool)
        self.bytes = self.values * self.dtype.itemsize
        self._frozen_weights = [p for name, p in model.named_parameters() if name in frozen]
        # The head's own statistics change in every round, and do not bear on the features.
        self._with_buffers = [
            layer for layer in model.modules() if survey.first_called.get(layer, 0) < len(before)
        ]
        self._digests: dict[Tensor, tuple[int, bytes]] = {}

    def features(self, x: Tensor) -> Tensor:
        """Runs the backbone alone, on normalised images."""
        return self._run(x, stops=True)[0]

    def checked_features(self, x: Tensor, read: ReadLogits) -> Tensor:
        """Also runs the whole model, and raises `NoCutError` unless the head gives the same."""
        features, output = self._run(x, stops=False)
        reason = "its head alone does not give what the whole model gives"
        with _as_refusal(reason):
            logits = read(self.head(features))
        if not self._is_near(logits, read(output)):
            raise NoCutError(reason)
        return features

    def head(self, features: Tensor, at_cut: Callable[[], None] = lambda: None) -> object:
        """What the model returns for the images that have these features."""

        def visit(place: Place, compute: Callable[[], Any]) -> Any:
            value = self._skipped[place] if place in self._skipped else compute()
            if place != self._place:
                return value
            leaves, form = pytree.tree_flatten(value)
            parts = features.split(self._sizes, 1)
            for (number, (shape, dtype)), part in zip(self._parts.items(), parts, strict=True):
                # A copy, since the head may work in place.
                leaves[number] = part.to(dtype, copy=True).reshape(len(part), *shape)
            at_cut()
            return pytree.tree_unflatten(leaves, form)

        return follow(self._model, self._blank, self._layers, self._frozen_layers, visit)

    def fingerprint(self) -> bytes:
        """Changes when the backbone's tensors do. It reads only those that were written to."""
        buffers = (buffer for layer in self._with_buffers for buffer in layer.buffers(False))
        known, self._digests = self._digests, {}
        for tensor in (*self._frozen_weights, *buffers):
            version, digest = known.get(tensor, (-1, b""))
            is_known = version == tensor._version
            self._digests[tensor] = tensor._version, digest if is_known else _digest(tensor)
        return hashlib.sha256(b"".join(digest for _, digest in self._digests.values())).digest()

    def prove_head(self, features: Tensor, read: ReadLogits) -> None:
        """Raises `NoCutError` if the head reads what the backbone's last pass has left behind.

        A hook that notes an earlier layer's output does that.
        """
        reason = "its head also reads values that an earlier layer or a hook has stored"
        logits = read(self.head(features))
        self.features(self._blank)
        with _as_refusal(reason):
            if not self._is_near(read(self.head(features)), logits):
                raise NoCutError(reason)

    def prove_training(self, x: Tensor, features: Tensor, read: ReadLogits) -> None:
        """Raises `NoCutError` unless the head trains as the whole model would.

        The whole model's backbone is in evaluation mode here, up to its last layer with weights.
        Dropout after that layer belongs to the head, so a cut behind it fails.
        """

        def seed() -> None:
            seed_generators(0, x.device)

        def outcome(output: object) -> tuple[Tensor, list[bool], Tensor]:
            """The logits, the parameters reached and the buffers spoilt, and the gradients."""
            logits = read(output)
            pull = torch.arange(logits.numel(), device=x.device).view_as(logits).cos()
            trained = [weight for weight in self._model.parameters() if weight.requires_grad]
            gradients = torch.autograd.grad((logits * pull).sum(), trained, allow_unused=True)
            values = torch.cat([g.to_dense().flatten() for g in gradients if g is not None])
            # An auxiliary head adds nothing to the logits, but NaN may reach its statistics.
            spoilt = [bool(buffer.isnan().any()) for buffer in self._model.buffers()]
            return logits, [gradient is not None for gradient in gradients] + spoilt, values

        self._model.train()
        with _restoring_buffers(self._model):
            seed()
            in_training, output = self._run(x, stops=False, at_cut=seed)
            logits, reached, gradients = outcome(output)
        if not self._is_near(in_training, features):
            raise NoCutError("its frozen layers give other features in training")
        with _restoring_buffers(self._model):
            own_logits, own_reached, own_gradients = outcome(self.head(in_training, seed))
        is_alike = self._is_near(own_logits, logits) and self._is_near(own_gradients, gradients)
        if not is_alike or own_reached != reached:
            raise NoCutError("its head alone does not train as the whole model does")

    def prove_independence(self, x: Tensor, features: Tensor) -> None:
        if not self._is_near(self.features(x), features):
            raise NoCutError("its frozen layers give other features in another batch")

    def _run(
        self, x: Tensor, stops: bool, at_cut: Callable[[], None] = lambda: None
    ) -> tuple[Tensor, object]:
        """Runs the model with its backbone in evaluation mode. Gives the features and output."""
        found: list[Tensor] = []
        skipped = list(self._skipped)
        while self._model.training and skipped and not [*skipped[-1].layer.parameters()]:
            skipped.pop()

        def visit(place: Place, compute: Callable[[], Any]) -> Any:
            if is_switched := self._model.training and place in skipped:
                place.layer.eval()
            value = compute()
            if is_switched:
                place.layer.train()
            if place == self._place:
                leaves = pytree.tree_leaves(value)
                found.append(torch.cat([leaves[n].reshape(len(x), -1) for n in self._parts], 1))
                if stops:
                    raise StopPass
                at_cut()
            return value

        output = follow(self._model, x, self._layers, self._frozen_layers, visit)
        if not found or found[0].requires_grad or found[0].shape[1] != self.values:
            raise NoCutError("it does not take the same way through its layers each time")
        return found[0], output

    def _is_near(self, found: Tensor, expected: Tensor) -> bool:
        """Whether two results differ by no more than rounding. NaN is near nothing."""
        if found.shape != expected.shape:
            return False
        has_16_bits = any(dtype.itemsize < 4 for _, dtype in self._parts.values())
        tolerance = ROUNDING_IN_16_BITS if has_16_bits else _ROUNDING
        found, expected = (values.detach().cpu().double() for values in (found, expected))
        return bool((found - expected).norm() <= tolerance * expected.norm())


def find_cut(
    model: nn.Module, frozen: Set[str], x: Tensor, read: ReadLogits, for_training: bool
) -> Cut:
    """Finds the last cut that passes the proof on `x`, or raises `NoCutError`.

    The model is left as it was, in evaluation mode. Only the proof for training draws from the
    global generators.
    """
    with _training_all_but(model.eval(), frozen), _restoring_buffers(model), torch.enable_grad():
        with _as_refusal():
            survey = _survey(model, frozen, x[:_STAND_IN_IMAGES])
        places = [place for place, work in survey.work.items() if work >= _LEAST_WORK]
        if not places:
            raise NoCutError(_too_early(model, frozen, survey))
        with _as_refusal():
            stand_ins = _stand_ins(model, survey, x[:_STAND_IN_IMAGES])
        refusal = NoCutError("no values between its layers hold all that its head needs")
        for place in reversed(places):
            if not (cut := Cut(model, frozen, survey, place, stand_ins)).values:
                continue
            try:
                with _as_refusal():
                    features = cut.checked_features(x, read)
                    cut.prove_head(features, read)
                    if for_training:
                        cut.prove_training(x[1:], features[1:], read)
                    else:
                        cut.prove_independence(x[1:], features[1:])
                return cut
            except NoCutError as error:
                refusal = error
            finally:
                model.eval()
        raise refusal


def _survey(model: nn.Module, frozen: Set[str], x: Tensor) -> _Survey:
    survey, work, is_over = _Survey(_frozen_layers(model, frozen)), 0, False

    def count(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal work
        survey.first_called.setdefault(layer, len(survey.work) + is_over)
        output = forward(*args, **kwargs)
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if isinstance(layer, torch.jit.ScriptModule):
            # Its inside is hidden, and this is the least that it can do.
            work += len(x) * sum(part.numel() for part in layer.parameters())
        elif isinstance(output, Tensor) and weight is not None and weight.ndim > 1:
            work += output.numel() * math.prod(weight.shape[1:])
        return output

    def visit(place: Place, compute: Callable[[], Any]) -> Any:
        nonlocal is_over
        value = compute()
        if not is_over:
            tensors = (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor))
            is_trained = place.is_output and place.layer not in survey.frozen_layers
            if is_over := is_trained or any(tensor.requires_grad for tensor in tensors):
                survey.last = place.layer
            else:
                survey.work[place] = work
        return value

    with intercepted(model.modules(), count):
        follow(model, x, model.modules(), survey.frozen_layers, visit)
    survey.work = {place: before / max(work, 1) for place, before in survey.work.items()}
    return survey


def _frozen_layers(model: nn.Module, frozen: Set[str]) -> set[nn.Module]:
    """The layers with no trained parameter in them, and no statistics that training updates."""
    changing = set()
    for prefix, layer in model.named_modules():
        names = [name for name, _ in layer.named_parameters(prefix, recurse=False)]
        if getattr(layer, "track_running_stats", False):
            names += [name for name, _ in layer.named_buffers(prefix, recurse=False)]
        if not frozen >= set(names):
            changing.add(layer)
    return {layer for layer in model.modules() if changing.isdisjoint(layer.modules())}


def _too_early(model: nn.Module, frozen: Set[str], survey: _Survey) -> str:
    assert survey.last is not None
    name = next(name for name, layer in model.named_modules() if layer is survey.last)
    weights = {key for key, _ in survey.last.named_parameters(name)}
    if survey.last in survey.frozen_layers or not name:
        cause = f"a trained parameter is used before {name or 'the end'}"
    elif getattr(survey.last, "track_running_stats", False) and weights <= frozen:
        cause = f"the statistics of {name} still change, as training.freeze does not name it"
    else:
        cause = f"training reaches back to {name}"
    return f"{cause}, and under half of the model's work comes before that"


@torch.no_grad()
def _stand_ins(model: nn.Module, survey: _Survey, x: Tensor) -> dict[Place, Any]:
    values: dict[Place, Any] = {}

    def visit(place: Place, compute: Callable[[], Any]) -> Any:
        values[place] = value = compute()
        if len(values) == len(survey.work):
            raise StopPass
        return value

    follow(model, torch.full_like(x, math.nan), model.modules(), survey.frozen_layers, visit)
    if values.keys() != survey.work.keys():
        raise NoCutError("the way through its layers depends on the images")
    return values


def _digest(tensor: Tensor) -> bytes:
    values = tensor.detach().cpu()
    # In the order of its memory, which saves a copy.
    if values.ndim == 4 and not values.is_contiguous():
        values = values.movedim(1, -1)
    return hashlib.sha256(values.flatten().contiguous().view(torch.uint8).numpy().data).digest()


@contextmanager
def _as_refusal(reason: str = "it fails when it is run in two parts") -> Iterator[None]:
    try:
        yield
    # The user's own model runs here, in ways that its author did not plan for.
    except Exception as error:
        if isinstance(error, NoCutError) or is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.100}"
        raise NoCutError(f"{reason} ({cause})") from None


@contextmanager
def _training_all_but(model: nn.Module, frozen: Set[str]) -> Iterator[None]:
    """Marks which parameters are trained, which a model that was rebuilt for scoring lacks."""
    before = {weight: weight.requires_grad for weight in model.parameters()}
    for name, weight in model.named_parameters():
        weight.requires_grad_(name not in frozen and weight.is_floating_point())
    try:
        yield
    finally:
        for weight, is_trained in before.items():
            weight.requires_grad_(is_trained)


@contextmanager
def _restoring_buffers(model: nn.Module) -> Iterator[None]:
    before = [
        (layer, name, buffer, buffer.clone())
        for layer in model.modules()
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for layer, name, buffer, values in before:
            layer._buffers[name] = buffer
            if not torch.equal(buffer, values):
                buffer.detach().copy_(values)
