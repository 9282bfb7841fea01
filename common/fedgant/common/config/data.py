"""The `data` section: which images, and how they are split."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fedgant.common.config.catalogue import IMAGENET_MEAN, IMAGENET_STD
from fedgant.common.config.section import Fraction, Keyword, LocalPath, Section, standard_spelling
from fedgant.common.config.user_code import is_factory_path
from fedgant.common.text import listed

MAX_CLASSES = 10_000
MAX_SIDE = 1024
DEFAULT_SHAPE = (3, 32, 32)
CUSTOM_KEYS = ("classes", "shape", "train", "window")
IMAGENET = "imagenet"
_LARGEST_SMALL_IMAGE = 64 * 64

DataName = Literal["demo", "mnist", "fashion-mnist", "cifar10", "cifar100", "custom"]
TaskName = Literal["single-label", "multi-label"]
Augmentation = Literal["crop", "flip", "vertical-flip", "rotate", "jitter"]
Augment = bool | tuple[Augmentation, ...]


def _two_numbers(value: Any) -> Any:
    if not (isinstance(value, list | tuple) and len(value) == 2):
        raise ValueError("give [low, high], such as [0, 4095] for 12-bit images")
    return value


def _rising(window: tuple[float, float]) -> tuple[float, float]:
    low, high = window
    if low >= high:
        raise ValueError("give [low, high], with low below high, and not a centre and a width")
    if not 1e-30 < high - low < 1e30:
        raise ValueError("its width is beyond what 32-bit floats can scale")
    return window


Window = Annotated[tuple[float, float], BeforeValidator(_two_numbers), AfterValidator(_rising)]
"""The stored values that become 0 and 255."""


class Iid(Section):
    """Equal shards."""

    name: Literal["iid"] = "iid"
    shuffle: bool = True
    """False cuts contiguous shards."""


class Dirichlet(Section):
    """Each class is spread over the clients in Dirichlet proportions (Hsu et al., 2019)."""

    name: Literal["dirichlet"] = "dirichlet"
    alpha: PositiveFloat = 0.5
    """Smaller is more skewed."""


class CappedDirichlet(Section):
    """As Dirichlet, but a shard with its equal part gets no more classes (Li et al., 2022)."""

    name: Literal["capped-dirichlet"] = "capped-dirichlet"
    alpha: PositiveFloat = 0.5


class Volume(Section):
    """Shard sizes fall geometrically."""

    name: Literal["volume"] = "volume"
    spread: float = Field(default=10.0, ge=1)
    """The first shard's size over the last one's."""


class Classes(Section):
    """The number of classes held falls evenly from the first shard to the last."""

    name: Literal["classes"] = "classes"
    most: PositiveInt | None = None
    """Null is all of them."""
    fewest: PositiveInt = 2


class LabelNoise(Section):
    """Equal shards, whose part of wrong labels rises evenly from none to `noise`."""

    name: Literal["label-noise"] = "label-noise"
    noise: Fraction = 0.6


class FeatureNoise(Section):
    """Equal shards, with Gaussian noise whose deviation rises evenly from none to `noise`."""

    name: Literal["feature-noise"] = "feature-noise"
    noise: float = Field(default=2.0, ge=0)
    """On pixels scaled to [-1, 1]."""


def _spell_out(value: Any) -> Any:
    """Expands a partition given by name alone, so that `volume` means `{name: volume}`."""
    spelt = {"name": value} if isinstance(value, str) else value
    if isinstance(spelt, dict) and "name" in spelt:
        return spelt | {"name": standard_spelling(spelt["name"])}
    return spelt


Partition = Annotated[
    Iid | Dirichlet | CappedDirichlet | Volume | Classes | LabelNoise | FeatureNoise,
    Field(discriminator="name"),
    BeforeValidator(_spell_out),
]


class DataSettings(Section):
    name: DataName = "demo"
    """`demo`, `mnist`, `fashion-mnist`, `cifar10`, `cifar100` or `custom`. The default is `custom`
    once `classes`, `shape`, `window` or `train` is given."""
    task: Annotated[TaskName, Keyword] = "single-label"
    """`single-label`, or `multi-label` for custom data in which an image has any number of classes,
    none included."""
    root: LocalPath = None
    """Holds built-in sets in torchvision's layout, and a missing one is fetched. Null is
    `~/.cache/fedgant`. Relative `train` and `test` paths start from a given root too."""
    partition: Partition = Iid()
    """How one set is split among the clients: `iid`, `dirichlet`, `capped-dirichlet`, `volume`,
    `classes`, `label-noise` or `feature-noise`."""
    limit: PositiveInt | None = None
    """Use only this many training images of the set that is split."""
    classes: tuple[str, ...] | None = None
    """Custom data: 2 to 10,000 names, or a count. Null reads them from the data that the
    coordinator can see."""
    shape: tuple[int, int, int] | None = None
    """Custom data: the channels (1 or 3), height and width (4 to 1,024) to which every image is
    converted. Null is `[3, 32, 32]`."""
    window: Window | None = None
    """Custom data: the stored values that become black and white, such as `[0, 4095]` for 12-bit
    images or `[-160, 240]` for CT. DICOM values are rescaled first. Null is a DICOM file's own
    window, or the whole range of a file's type."""
    train: LocalPath = None
    """Custom data: one folder, or CSV, .npz or Parquet file, to split among the clients."""
    test: LocalPath = None
    """Images for the accuracy curve, in any form that `--data` takes. The shares never use them.
    Null is a built-in set's own."""
    mean: tuple[float, ...] | None = None
    """Subtracted from pixels in [0, 1]: one number, one for each channel, or `imagenet`. Null is
    the starting weights' own if that is known, or CIFAR's for CIFAR, or else 0."""
    std: tuple[PositiveFloat, ...] | None = None
    """What the pixels are then divided by, given in the same way. With no other default it is 1."""
    augment: Augment | None = None
    """Random changes in training: a list from `crop`, `flip`, `vertical-flip`, `rotate` and
    `jitter`. `true` is a crop of 4 pixels and a flip. Null is `true` for CIFAR, or else `false`."""

    def locate(self, path: str) -> Path:
        return _locate(self.root, path)

    @model_validator(mode="before")
    @classmethod
    def _own_data_is_custom(cls, value: Any) -> Any:
        if isinstance(value, dict) and (
            any(value.get(key) for key in CUSTOM_KEYS)
            or standard_spelling(value.get("task")) == "multi-label"
        ):
            return {"name": "custom", **value}
        return value

    @field_validator("name", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: object) -> object:
        by_letters = {name.replace("-", ""): name for name in get_args(DataName)}
        return by_letters.get(re.sub("[ _-]", "", str(value).lower()), value)

    @field_validator(*CUSTOM_KEYS)
    @classmethod
    def _only_for_custom(cls, value: object, info: ValidationInfo) -> object:
        if value is not None and (name := info.data.get("name", "custom")) != "custom":
            raise ValueError(f"{name} has its own; remove this key, or set data.name to custom")
        return value

    @field_validator("task")
    @classmethod
    def _built_in_sets_have_one_label(cls, task: str, info: ValidationInfo) -> str:
        if task == "multi-label" and (name := info.data.get("name", "custom")) != "custom":
            raise ValueError(f"{name} has one label an image; remove this key, or data.name")
        return task

    @field_validator("classes", mode="before")
    @classmethod
    def _number_the_classes(cls, value: Any) -> Any:
        if isinstance(value, str | int):
            if not str(value).isdecimal():
                raise ValueError(f"give a list such as [cat, dog], or a count, not {value!r}")
            return [str(index) for index in range(min(int(value), MAX_CLASSES + 1))]
        return value

    @field_validator("classes")
    @classmethod
    def _distinct_classes(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names is not None:
            if not 2 <= len(names) <= MAX_CLASSES:
                raise ValueError(f"a run needs 2 to {MAX_CLASSES:,} classes")
            name, times = Counter(names).most_common(1)[0]
            if times > 1:
                raise ValueError(f"{name!r} is listed more than once")
        return names

    @field_validator("shape", mode="before")
    @classmethod
    def _three_numbers(cls, value: Any) -> Any:
        if value is not None and not (isinstance(value, list | tuple) and len(value) == 3):
            raise ValueError("give [channels, height, width], such as [3, 32, 32]")
        return value

    @field_validator("shape")
    @classmethod
    def _image_shape(cls, shape: tuple[int, int, int] | None) -> tuple[int, int, int] | None:
        if shape and not is_image_shape(shape):
            raise ValueError(
                f"give [channels, height, width], with 1 or 3 channels and sides of 4 to {MAX_SIDE}"
            )
        return shape

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _per_channel(cls, value: Any, info: ValidationInfo) -> Any:
        if str(value).lower() == IMAGENET:
            return IMAGENET_MEAN if info.field_name == "mean" else IMAGENET_STD
        return [value] if isinstance(value, str | float | int) else value

    @field_validator("augment", mode="before")
    @classmethod
    def _switch_or_list(cls, value: Any) -> Any:
        if value is None:
            return None
        with suppress(ValidationError):
            return TypeAdapter(bool).validate_python(value)
        words = set(re.findall(r"[\w-]+", str(value).lower().replace("_", "-")))
        known = get_args(Augmentation)
        if unknown := sorted(words - {*known, "none"}):
            raise ValueError(f"give true, false or a list from {listed(known)}, not {unknown[0]!r}")
        return tuple(word for word in known if word in words) or False

    @field_validator("train", "test")
    @classmethod
    def _exists(cls, path: str | None, info: ValidationInfo) -> str | None:
        is_checked = info.context and path and not is_factory_path(path)
        if path and is_checked and not (found := _locate(info.data.get("root"), path)).exists():
            raise ValueError(f"there is no folder or file {found.absolute()}")
        return path


def is_image_shape(shape: tuple[int, int, int]) -> bool:
    return shape[0] in (1, 3) and all(4 <= side <= MAX_SIDE for side in shape[1:])


def is_large(shape: tuple[int, int, int]) -> bool:
    """Whether images of this shape are scored on crops of the samples, and not on blends."""
    return shape[1] * shape[2] > _LARGEST_SMALL_IMAGE


def _locate(root: str | None, path: str) -> Path:
    found = Path(root or ".").expanduser() / Path(path).expanduser()
    return Path(path) if is_factory_path(path) and not found.exists() else found
