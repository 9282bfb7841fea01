"""Running a model on images."""

import math
from collections.abc import Iterable, Set
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fedgant.common.learning_task import TASKS
from fedgant.common.models.cut import PROOF_IMAGES, Cut, NoCutError, find_cut
from fedgant.common.models.devices import using
from fedgant.common.models.outputs import read_logits
from fedgant.common.models.pooling import halving_pools, quick_pooling
from fedgant.common.plan import ImageSpec

_VALUES_IN_CACHE = 1 << 18
"""A CPU is quickest while a batch's activations fit its cache."""
_FEW_IMAGES = 16
_VALUES_ON_A_CPU, _VALUES_ON_A_GPU = 1 << 20, 1 << 22
"""These bound the memory that a batch takes."""
MAX_FEATURE_BYTES = 2_000_000_000


class Classifier(nn.Module):
    """A model behind the run's preprocessing. Takes pixels up to 255, and gives float32 logits."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, images: ImageSpec, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.images = images
        self.task = TASKS[images.task]
        self.device = device
        self.batch_size = batch_size(images.shape, device)
        self.register_buffer("mean", torch.tensor(images.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(images.std).view(-1, 1, 1))
        floating = (p.dtype for p in model.parameters() if p.is_floating_point())
        self._input_dtype = next(floating, torch.float32)
        self.to(device)
        self.pools = halving_pools(model) if device.type == "cpu" else []
        self.cut: Cut | None = None
        """Between a frozen backbone and its head, once `keep_features` has found one."""
        self._search: tuple[Set[str], bool] | None = None
        self._refusal: str | None = None
        self._kept = WeakIdKeyDictionary()
        """By the tensor of images: the backbone's fingerprint, and their features."""

    def normalised(self, x: Tensor) -> Tensor:
        return ((x.to(self.device) / 255 - self.mean) / self.std).to(self._input_dtype)

    def output_for(self, x: Tensor) -> object:
        """Whatever the model returns, from which `forward` reads the logits."""
        with using(self.device):
            return self.model(self.normalised(x))

    def forward(self, x: Tensor) -> Tensor:
        return self._read(self.output_for(x))

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """Logits on the CPU for any number of images, in evaluation mode.

        With a cut, the features of `x` are kept for as long as that tensor lives.
        """
        self.eval()
        if not len(x):
            return torch.empty(0, len(self.images.classes))
        batches = x.split(self.batch_size)
        if self.cut:
            with suppress(NoCutError):
                if (features := self.kept_features(x)) is not None:
                    return self.predict_from(features)
                # The same arithmetic, so that no result depends on what else is in memory.
                return torch.cat([self.predict_from(self.features(b)) for b in batches])
        with quick_pooling(self.pools):
            return torch.cat([self(self._fitted(batch)) for batch in batches]).cpu()

    def keep_features(self, frozen: Set[str], for_training: bool = False) -> str | None:
        """Looks for a cut behind the `frozen` tensors. If there is none, it returns why."""
        if self._search != (frozen, for_training):
            self._search, self.cut, self._refusal = (frozenset(frozen), for_training), None, None
            self._kept.clear()
            try:
                self.cut = self._find_cut(frozen, for_training)
            except NoCutError as error:
                self._refusal = str(error)
        return self._refusal

    @torch.no_grad()
    def features(self, batch: Tensor, is_checked: bool = True) -> Tensor:
        """The features of one batch, on the CPU.

        If it `is_checked`, it raises `NoCutError` unless the head gives the whole model's logits.
        """
        assert self.cut
        self.eval()
        x = self.normalised(self._fitted(batch))
        with using(self.device):
            cut = self.cut
            return (cut.checked_features(x, self._read) if is_checked else cut.features(x)).cpu()

    def head(self, features: Tensor) -> Tensor:
        """The logits of the images that have these features, in the model's present mode."""
        assert self.cut
        with using(self.device):
            return self._read(self.cut.head(features.to(self.device)))

    @torch.no_grad()
    def predict_from(self, features: Tensor) -> Tensor:
        self.eval()
        return torch.cat([self.head(batch) for batch in features.split(self.batch_size)]).cpu()

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        """Gives `x[rows]`, for which the features that are kept of `x` then serve."""
        part = x[rows]
        if x in self._kept:
            fingerprint, features = self._kept[x]
            self._kept[part] = fingerprint, features[rows]
        return part

    def kept_features(self, x: Tensor) -> Tensor | None:
        """Computes them if they are missing or stale. None if there is no room for them."""
        cut = self.cut
        assert cut
        fingerprint = cut.fingerprint()
        if x not in self._kept or self._kept[x][0] != fingerprint:
            self._kept.pop(x, None)
            used = sum(features.nbytes for _, features in self._kept.values())
            if used + len(x) * cut.bytes > MAX_FEATURE_BYTES:
                return None
            room = torch.empty(len(x), cut.values, dtype=cut.dtype)
            for start in range(0, len(x), self.batch_size):
                batch = slice(start, start + self.batch_size)
                room[batch] = self.features(x[batch])
            self._kept[x] = fingerprint, room
        features: Tensor = self._kept[x][1]
        return features

    def _find_cut(self, frozen: Set[str], for_training: bool) -> Cut:
        if not any(name in frozen for name, _ in self.model.named_parameters()):
            raise NoCutError("no layer is frozen")
        # Noise, since clients that share a model must get one cut whichever of them comes first.
        random = torch.Generator().manual_seed(0)
        x = self.normalised(
            torch.randint(256, (PROOF_IMAGES, *self.images.shape), generator=random)
        )
        weights = (w for name, w in self.model.named_parameters() if name in frozen)
        kernels = [w for w in weights if w.ndim == 4 and w.is_cpu and w.is_contiguous()]
        with using(self.device):
            if kernels:
                # On a CPU, convolutions are half as fast again in this layout. Code that calls
                # `view` on their output fails in it.
                _lay_out(kernels, torch.channels_last)
                with suppress(NoCutError):
                    return find_cut(self.model, frozen, x, self._read, for_training)
                _lay_out(kernels, torch.contiguous_format)
            return find_cut(self.model, frozen, x, self._read, for_training)

    def _read(self, output: object) -> Tensor:
        return read_logits(output, self.images, row_by_row=not self.training)

    def _fitted(self, x: Tensor) -> Tensor:
        """Resizes images to the run's size, since generated ones may be smaller."""
        if x.shape[2:] == (size := self.images.shape[1:]):
            return x
        return nn.functional.interpolate(x.to(self.device).float(), size, mode="bilinear")


def _lay_out(weights: Iterable[Tensor], layout: torch.memory_format) -> None:
    for weight in weights:
        weight.data = weight.detach().clone(memory_format=layout)


def batch_size(shape: tuple[int, int, int], device: torch.device) -> int:
    """Chooses how many images to predict at once.

    It is at least two, since a model may squeeze away the dimension of a single image.
    """
    values = math.prod(shape)
    if device.type != "cpu":
        return max(_VALUES_ON_A_GPU // values, 2)
    return max(_VALUES_IN_CACHE // values, min(_FEW_IMAGES, _VALUES_ON_A_CPU // values), 2)
