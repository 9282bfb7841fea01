"""Every setting, with its default and its limits.

Checks against this machine, such as whether a file exists, run only when validation is given a
context. The settings of a stored run are read without one.
"""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator

from fedgant.common.config.data import DataSettings
from fedgant.common.config.section import Fraction, Keyword, Momentum, Seconds, Section
from fedgant.common.limits import MAX_CLIENTS
from fedgant.common.model_names import check_model_name

Aggregator = Literal["mean", "median", "trimmed-mean"]
Compression = Literal["none", "16-bit", "8-bit"]


class FederationSettings(Section):
    clients: int = Field(default=4, ge=1, le=MAX_CLIENTS)
    per_round: PositiveInt | None = None
    """Null is all of them."""
    rounds: int = Field(default=8, ge=1, le=100_000)
    lambda_: PositiveFloat | None = Field(default=None, alias="lambda")
    """Null weights the diffs by sample count. A number gives G + lambda * sum(diffs)."""
    max_weight: float = Field(default=0.5, ge=0.5, le=1)
    """The most that one of three or more diffs weighs, whatever count its client claims."""
    round_timeout: Seconds = 3600.0
    quorum: PositiveInt | None = None
    """The diffs that a round needs when some are missing. Null is a majority of `per_round`."""
    aggregator: Annotated[Aggregator, Keyword] = "mean"
    """`mean` is FedAvg. The other two work on each coordinate, and give every diff one vote."""
    trim: float = Field(default=0.2, gt=0, lt=0.5)
    """The part of the values, rounded up, that `trimmed-mean` drops at each end."""
    max_norm_ratio: float | None = Field(default=10.0, gt=1)
    """Leaves out a diff this many times as large as the others. Null takes any finite diff."""

    @property
    def picks(self) -> int:
        return self.per_round or self.clients

    @property
    def diffs_needed(self) -> int:
        return self.quorum_among(self.clients)

    def quorum_among(self, clients: int) -> int:
        return self.quorum or min(self.picks, clients) // 2 + 1

    @field_validator("per_round")
    @classmethod
    def _within_clients(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value and value > (clients := info.data.get("clients", value)):
            raise ValueError(f"{value} is more than the {clients} clients; lower it, or add some")
        return value

    @field_validator("aggregator")
    @classmethod
    def _lambda_is_for_the_mean(cls, value: str, info: ValidationInfo) -> str:
        if value != "mean" and info.data.get("lambda_"):
            raise ValueError(f"{value} does not weigh diffs; set federation.lambda to null")
        return value

    @field_validator("quorum")
    @classmethod
    def _within_picks(cls, value: int | None, info: ValidationInfo) -> int | None:
        picks = info.data.get("per_round") or info.data.get("clients")
        if value and picks and value > picks:
            raise ValueError(f"{value} is more than the {picks} clients picked each round")
        return value


class TrainingSettings(Section):
    epochs: PositiveInt = 2
    batch_size: int = Field(default=32, ge=2)
    """BatchNorm cannot train on a batch of one."""
    lr: PositiveFloat = 0.03
    momentum: Momentum = 0.8
    threads: int = Field(default=1, ge=1, le=256)
    """CPU threads per client. It is a setting because the result's last bits depend on it."""
    precision: Annotated[Literal["float32", "bfloat16"], Keyword] = "float32"
    """`bfloat16` is mixed precision: the weights and the diff keep their own dtype."""


class CompressionSettings(Section):
    diffs: Compression = "none"
    model: Compression = "none"
    """Of the model that clients train from. The final one is always exact."""

    @field_validator("diffs", "model", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: object) -> str:
        text = re.sub("^(off|false)$", "none", str(value).lower())
        return re.sub(r"^(8|16)(?:[ _-]?bits?)?$", r"\1-bit", text)


class AuditionSettings(Section):
    epochs: int | Literal["auto"] = "auto"
    """`auto` trains until the loss levels off."""
    lr: PositiveFloat | None = None
    """Null is as in training, and likewise for `momentum`."""
    momentum: Momentum | None = None
    timeout: Seconds = 6 * 3600.0
    """How long clients have to join and audition before round 1 starts without them."""

    @field_validator("epochs", mode="before")
    @classmethod
    def _count_or_auto(cls, value: object) -> int | str:
        text = str(value).lower()
        if text != "auto" and not (text.isdecimal() and int(text) > 0):
            raise ValueError(f"give a whole number above 0, or auto, not {value!r}")
        return text if text == "auto" else int(text)


class GantSettings(Section):
    alpha: Fraction = 0.5
    """How far the joint model's doubt lowers a shared sample's target, and its weight."""
    beta: Fraction = 0.5
    """How far it lowers a generated image's target, and how hard it steers the generator."""
    mu: Fraction = 0.3
    """The target of a generated image that the joint model has no doubt about."""
    coverage: float = Field(default=3.0, ge=0)
    """The weight of the term that pulls generated images towards the shared samples."""
    steps: PositiveInt = 40
    keep: float = Field(default=0.9, gt=0, le=1)
    """The part of each class's generated images that the filter keeps."""
    generator_loss: Annotated[Literal["non-saturating", "minimax"], Keyword] = "non-saturating"


class ScoringSettings(Section):
    evidence: Annotated[Literal["samples", "private", "none"], Keyword] = "samples"
    """`private` sends a noisy summary in place of images. `none` is FedAvg with no scores."""
    samples_per_client: PositiveInt = 64
    """A client never sends more than an eighth of its data."""
    epsilon: PositiveFloat = 2.0
    """Of a private summary."""
    local_model: Annotated[Literal["audition", "last-round"], Keyword] = "audition"
    """Which M_k the `gant` field uses."""
    gant: GantSettings = GantSettings()
    budget: Decimal | None = Field(default=None, gt=0, max_digits=18, decimal_places=2)
    """An amount to split by share."""
    weigh_by_count: bool = False
    """Weighs votes as FedAvg weighs diffs. It is fairer, but only if the counts are audited."""
    cross_check: bool = False
    """Also gives the shares on the real test set. They are never the ones to pay by."""

    @property
    def enabled(self) -> bool:
        return self.evidence != "none"


class Settings(Section):
    seed: int = 0
    model: str = "cnn"
    """`cnn`, a torchvision classifier, or module:function."""
    weights: str | None = None
    """A local file of starting weights."""
    data: DataSettings = DataSettings()
    federation: FederationSettings = FederationSettings()
    training: TrainingSettings = TrainingSettings()
    compression: CompressionSettings = CompressionSettings()
    audition: AuditionSettings = AuditionSettings()
    scoring: ScoringSettings = ScoringSettings()

    @field_validator("model")
    @classmethod
    def _known_model(cls, name: str, info: ValidationInfo) -> str:
        return check_model_name(name) if info.context else name

    @field_validator("weights")
    @classmethod
    def _exists(cls, path: str | None, info: ValidationInfo) -> str | None:
        if path and info.context and not (found := Path(path).expanduser()).is_file():
            raise ValueError(f"there is no file {found.absolute()}")
        return path
