"""Every setting, with its default and its limits.

Each docstring is shown to users, in the config reference and by `fedgant init`. A new setting's
default must be what runs did without it, since that is what older run folders are read with.

Checks against this machine, such as whether a file exists, run only when validation is given a
context. The settings of a stored run are read without one.
"""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fedgant.common.config.data import IMAGENET, DataSettings
from fedgant.common.config.payment import AmountAlone, Currency, OrPercent, Owners
from fedgant.common.config.privacy import PrivacySettings, private_audition_epochs
from fedgant.common.config.section import (
    Fraction,
    Keyword,
    LocalPath,
    Momentum,
    Seconds,
    Section,
    Words,
)
from fedgant.common.config.server_optimizer import ServerOptimizerSettings
from fedgant.common.config.user_code import check_model_name
from fedgant.common.limits import MAX_CLIENTS, MAX_EPOCHS

Aggregator = Literal["mean", "median", "trimmed-mean"]
Compression = Literal["none", "16-bit", "8-bit", "sparse"]
MetricName = Literal["accuracy", "balanced-accuracy", "auroc", "auprc", "f1"]
AREAS = ("auroc", "auprc")
"""The metrics that rest on the order of all images' scores."""
Evidence = Literal["samples", "private", "none", "any"]
WITH_SUMMARIES = ("private", "any")
"""The kinds of evidence under which a client may send a private summary."""
Schedule = Literal["constant", "linear", "cosine", "exponential"]

MAX_ROUNDS = 100_000
MAX_FOLDS = 10
MAX_COALITIONS = 4095
"""All those of twelve members."""
MAX_CLASS_WEIGHT = 1e6
_CLASS_WEIGHT: TypeAdapter[float] = TypeAdapter(
    Annotated[float, Field(ge=1 / MAX_CLASS_WEIGHT, le=MAX_CLASS_WEIGHT)]
)


def scored_metric(metric: str) -> str:
    """What retraining values a model by. Plain accuracy would make a rare class worthless."""
    return "balanced-accuracy" if metric == "accuracy" else metric


class FederationSettings(Section):
    clients: int = Field(default=4, ge=1, le=MAX_CLIENTS)
    """How many take part, at most 10,000."""
    per_round: PositiveInt | None = None
    """How many are picked each round, by the seed and the round. Null is all of them."""
    rounds: int = Field(default=8, ge=1, le=MAX_ROUNDS)
    """How often the clients train and their diffs are averaged."""
    patience: PositiveInt | None = None
    """Stops early, after this many rounds with no new best value of what `evaluation.stop_on`
    names. Null never stops early."""
    min_improvement: float = Field(default=0.001, ge=0)
    """How much better a value must be to count as a new best, for `patience`."""
    lambda_: PositiveFloat | None = Field(default=None, alias="lambda")
    """Null weights the diffs by sample count. A number gives `G + lambda * sum(diffs)`."""
    max_weight: float = Field(default=0.5, ge=0.5, le=1)
    """From 0.5 to 1: the most that one of three or more diffs weighs, whatever its count."""
    round_timeout: Seconds = 3600.0
    """How long a round waits for its diffs."""
    quorum: PositiveInt | None = None
    """The diffs that a round needs when some are missing. Null is a majority of `per_round`."""
    aggregator: Annotated[Aggregator, Keyword] = "mean"
    """`mean` is FedAvg. The robust `median` and `trimmed-mean` give every diff one vote on each
    coordinate, and take no `lambda`."""
    trim: float = Field(default=0.2, gt=0, lt=0.5)
    """Under 0.5: the part of the values, rounded up, that `trimmed-mean` drops at each end."""
    max_norm_ratio: float | None = Field(default=10.0, gt=1)
    """Leaves out a diff this many times as large as the others. Null takes any finite diff."""
    server_optimizer: ServerOptimizerSettings = ServerOptimizerSettings()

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
    """Passes over a client's images in each round."""
    batch_size: int = Field(default=32, ge=2)
    """At least 2, since BatchNorm cannot train on a batch of one."""
    optimizer: Annotated[Literal["sgd", "adamw"], Keyword] = "sgd"
    """`sgd` or `adamw`. It starts afresh each round."""
    lr: PositiveFloat = 0.03
    """The learning rate. With `adamw`, the default is 0.001."""
    momentum: Momentum = 0.8
    """Of `sgd`. `adamw` has PyTorch's betas, 0.9 and 0.999."""
    weight_decay: float = Field(default=0.0, ge=0)
    """On every trained parameter: an L2 penalty with `sgd`, and decoupled with `adamw`."""
    lr_schedule: Annotated[Schedule, Keyword] = "constant"
    """`constant`, `linear`, `cosine` or `exponential`: how the rate goes from `lr` in the first
    round to `final_lr` in the last."""
    final_lr: PositiveFloat | None = None
    """Where the schedule ends. Null is a tenth of `lr`."""
    fedprox_mu: float = Field(default=0.0, ge=0)
    """FedProx: adds mu/2 times the squared distance from the global model to a round's loss."""
    scaffold: bool = False
    """SCAFFOLD: corrects each step for how far the client's data pulls away from the others'. A
    client downloads twice as much."""
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] | None = None
    """Multiplies each image's loss by its class's weight, in the rounds and the audition.
    `balanced` makes every class count alike, going by all clients' counts together. Or give
    weights by name, as in `{tumour: 20}`, and the other classes have 1."""
    freeze: Words = ()
    """Layers that are neither trained nor sent: names such as `[conv1, layer1]`, patterns such as
    `blocks.?`, or `backbone` for all but the head."""
    local_layers: Words = ()
    """Layers that each site trains and keeps, and never sends: names or patterns as in `freeze`, or
    `norm` for all normalisation layers, as in FedBN. Each site then has a model of its own."""
    views: int = Field(default=3, ge=0, le=1000)
    """A frozen backbone runs once on each image or, with augmentation, on this many fixed forms of
    it. 0 runs it in every epoch, on fresh ones."""
    threads: int = Field(default=1, ge=1, le=256)
    """CPU threads per client. It is a setting because the model's last bits depend on it."""
    precision: Annotated[Literal["float32", "bfloat16"], Keyword] = "float32"
    """`bfloat16` is mixed precision: faster on hardware that has it, and slower on other CPUs.
    Weights and diffs keep their dtype."""

    @model_validator(mode="before")
    @classmethod
    def _adamw_has_its_own_rate(cls, value: Any) -> Any:
        if isinstance(value, dict) and str(value.get("optimizer")).lower() == "adamw":
            return {"lr": 0.001, **value}
        return value

    @field_validator("class_weights", mode="plain")
    @classmethod
    def _balanced_or_by_name(cls, value: object) -> str | dict[str, float] | None:
        if not value or str(value).lower() == "none":
            return None
        if str(value).lower() == "balanced":
            return "balanced"
        if not isinstance(value, dict):
            raise ValueError("give balanced, or weights by class name, as in {tumour: 20}")
        weights = {}
        for name, weight in value.items():
            try:
                weights[str(name)] = _CLASS_WEIGHT.validate_python(weight)
            except ValidationError:
                raise ValueError(
                    f"the weight of {name} is {weight!r}; give a number from 0.000001 to 1000000"
                ) from None
        return weights

    @field_validator("final_lr")
    @classmethod
    def _needs_a_schedule(cls, value: float | None, info: ValidationInfo) -> float | None:
        if value and info.data.get("lr_schedule") == "constant":
            raise ValueError("it needs a training.lr_schedule, such as cosine")
        return value


class CompressionSettings(Section):
    diffs: Compression = "none"
    """`16-bit` or `8-bit` rounds what clients send. `sparse` sends only the largest changes, and
    keeps the rest for later rounds."""
    model: Compression = "none"
    """The same for the model that clients train from. The final one is always exact."""

    @field_validator("diffs", "model", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: object) -> str:
        text = re.sub("^(off|false)$", "none", str(value).lower())
        return re.sub(r"^(8|16)(?:[ _-]?bits?)?$", r"\1-bit", text)


class AuditionSettings(Section):
    epochs: int | Literal["auto"] = "auto"
    """A number, or `auto`: as many as a client trains for in all the rounds, on average, or fewer
    if the loss levels off. With `privacy.epsilon`, `auto` is half of those of all the rounds."""
    lr: PositiveFloat | None = None
    """Null is `training.lr`. An audition has no schedule and no FedProx."""
    momentum: Momentum | None = None
    """Null is `training.momentum`."""
    timeout: Seconds = 6 * 3600.0
    """How long clients have to join and train alone before round 1 starts without them."""

    @field_validator("epochs", mode="before")
    @classmethod
    def _count_or_auto(cls, value: object) -> int | str:
        text = str(value).lower()
        if text != "auto" and not (text.isdecimal() and int(text) > 0):
            raise ValueError(f"give a whole number above 0, or auto, not {value!r}")
        return text if text == "auto" else int(text)


class EvaluationSettings(Section):
    holdout: float = Field(default=0.0, ge=0, le=0.5)
    """From 0 to 0.5: the part of each client's images, in whole groups, that it never trains on.
    It tests each round's model on them, and sends only counts and sums."""
    metric: Annotated[MetricName, Keyword] = "accuracy"
    """`accuracy`, `balanced-accuracy`, `auroc`, `auprc` or `f1`: what each round is judged by. It
    is measured on the held-out images or, with none, on `data.test`."""
    keep: Annotated[Literal["last", "best"], Keyword] = "last"
    """`last` or `best`: which round's model is the result."""
    share_scores: bool = True
    """False keeps the held-out images' counts by score at the sites. There is then no pooled AUROC,
    AUPRC, curve or threshold."""
    stop_on: Annotated[Literal["loss", "metric"], Keyword] = "loss"
    """What `federation.patience` watches. `loss` is the test loss or, with no test set, the
    training loss. The default is `metric` once any other key of this section is given."""

    @model_validator(mode="before")
    @classmethod
    def _stops_on_the_metric(cls, value: Any) -> Any:
        return {"stop_on": "metric", **value} if value and isinstance(value, dict) else value

    @property
    def scored_metric(self) -> str:
        return scored_metric(self.metric)

    @field_validator("share_scores")
    @classmethod
    def _areas_need_scores(cls, shares: bool, info: ValidationInfo) -> bool:
        if not shares and (metric := info.data.get("metric")) in AREAS:
            raise ValueError(f"a pooled {metric} needs them; choose another evaluation.metric")
        return shares


class GantSettings(Section):
    alpha: Fraction = 0.5
    """From 0 to 1: how far the joint model's doubt lowers a shared sample's target and weight."""
    beta: Fraction = 0.5
    """From 0 to 1: how far doubt lowers a generated image's target, and how hard it steers."""
    mu: Fraction = 0.3
    """From 0 to 1: the target of a generated image that the joint model has no doubt about."""
    coverage: float = Field(default=3.0, ge=0)
    """The weight of the term that pulls generated images towards the shared samples."""
    steps: PositiveInt = 40
    """Of the generator's training."""
    keep: float = Field(default=0.9, gt=0, le=1)
    """The part of each class's generated images that the filter keeps."""
    generator_loss: Annotated[Literal["non-saturating", "minimax"], Keyword] = "non-saturating"
    """`non-saturating`, or the paper's `minimax`."""


class ScoringSettings(Section):
    method: Annotated[Literal["votes", "retraining"], Keyword] = "votes"
    """`votes` estimates the shares on a generated test set. `retraining` measures them, by training
    groups of clients and testing those at the sites, and costs several times the run itself."""
    evidence: Annotated[Evidence, Keyword] = "samples"
    """`samples` sends the coordinator a few images, and `private` a noisy summary in their place.
    `any` lets each client send the most that it consents to, or nothing. `none` sends neither, and
    has no audition, so only `retraining` can give it scores."""
    samples_per_client: PositiveInt = 64
    """Images that each client sends, and never more than an eighth of its data."""
    epsilon: PositiveFloat = 2.0
    """Of a private summary. Lower is more private, and gives noisier scores. With
    `privacy.epsilon` it comes out of that, and the default is a third of it."""
    local_model: Annotated[Literal["audition", "last-round"], Keyword] = "audition"
    """`audition` or `last-round`: which of a client's models the `gant` field uses."""
    gant: GantSettings = GantSettings()
    budget: Annotated[Decimal | None, AmountAlone] = Field(
        default=None, gt=0, max_digits=18, decimal_places=2
    )
    """An amount to split by share, with at most two decimal places."""
    currency: Currency = None
    """What the budget is in: a code or a sign, such as EUR or €. It only labels the amounts."""
    base: Annotated[Fraction, OrPercent] = 0.0
    """The part of the budget that is split equally among the members who did the work, such as 0.2
    or 20%."""
    max_share: Annotated[float | None, OrPercent] = Field(default=None, gt=0, le=1)
    """The most that one member gets, such as 0.4 or 40%. What is over it goes to the others, by
    their shares."""
    owners: Owners = Field(default_factory=dict)
    """Clients that belong together and are scored as one member, as in `{trust: [east, west]}`."""
    folds: int = Field(default=3, ge=1, le=MAX_FOLDS)
    """For `retraining`: each client's images are cut into this many parts, and each part tests the
    models that trained on the rest. 1 tests on the held-out images alone."""
    coalitions: int | Literal["auto", "all"] = "auto"
    """For `retraining`: how many groups of members are trained for each fold. `all` takes up to 12
    members. `auto` is `all` where that is cheap, and a sample otherwise. With `privacy.epsilon`, it
    is each member alone and all together."""
    weigh_by_count: bool = False
    """For `votes`: weighs them as FedAvg weighs diffs. It is fairer, but only if the counts are
    audited."""
    cross_check: bool = False
    """For `votes`: also gives the shares on the real test set. They are not the ones to pay by."""

    @field_validator("coalitions", mode="before")
    @classmethod
    def _count_or_word(cls, value: object) -> int | str:
        if (text := str(value).lower()) in ("auto", "all"):
            return text
        if not (text.isdecimal() and 0 < int(text) <= MAX_COALITIONS):
            raise ValueError(
                f"give auto, all, or a whole number from 1 to {MAX_COALITIONS:,}, not {value!r}"
            )
        return int(text)

    @property
    def has_auditions(self) -> bool:
        return self.evidence != "none"

    @property
    def retrains(self) -> bool:
        return self.method == "retraining"

    @property
    def enabled(self) -> bool:
        return self.has_auditions or self.retrains


class Settings(Section):
    seed: int = 0
    """Decides every random draw."""
    model: str = "cnn"
    """`cnn` (a small network), `group-norm-cnn` (a smaller one, for `privacy.epsilon`), a
    torchvision classifier such as `resnet18`, or module:function."""
    weights: LocalPath = None
    """Starting weights: a .safetensors or PyTorch file, an earlier run's folder, or `imagenet` for
    a torchvision model's own. A head of another size starts afresh."""
    data: DataSettings = DataSettings()
    federation: FederationSettings = FederationSettings()
    training: TrainingSettings = TrainingSettings()
    compression: CompressionSettings = CompressionSettings()
    audition: AuditionSettings = AuditionSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    privacy: PrivacySettings = PrivacySettings()
    scoring: ScoringSettings = Field(default=ScoringSettings(), validate_default=True)

    @property
    def max_audition_epochs(self) -> int:
        """With `auto`, the auditions together may cost as much as the rounds do."""
        if self.audition.epochs != "auto":
            return min(self.audition.epochs, MAX_EPOCHS)
        federation = self.federation
        epochs = federation.rounds * self.training.epochs * federation.picks // federation.clients
        if self.privacy.epsilon:
            epochs = private_audition_epochs(federation.rounds, self.training.epochs)
        return min(max(epochs, 1), MAX_EPOCHS)

    @property
    def private_tests(self) -> dict[str, Any]:
        """The plan's fields by which a private client shares out its tests' budget."""
        evaluation, scoring, clients = self.evaluation, self.scoring, self.federation.clients
        is_watched = self.federation.patience and evaluation.stop_on == "metric"
        is_private, coalitions = bool(self.privacy.epsilon), scoring.coalitions
        # Each model makes the reports on all others noisier, so `auto` takes the fewest.
        wanted = {"auto": 0, "all": 2**self.expected_members - 1}.get(str(coalitions), coalitions)
        trained = min(max(int(wanted), clients + 1), 2**clients - 1, MAX_COALITIONS)
        return {
            "tests_rounds": is_private and bool(evaluation.keep == "best" or is_watched),
            "fold_models": trained + 1 if is_private and scoring.retrains else 0,
        }

    @property
    def expected_members(self) -> int:
        """How many members there are if the clients that `scoring.owners` lists all join."""
        clients, owners = self.federation.clients, self.scoring.owners
        return min(max(clients - sum(map(len, owners.values())), 0) + len(owners), clients)

    @property
    def carries_tensors(self) -> bool:
        """Whether a client takes tensors of its own from one round into the next."""
        return bool(self.training.local_layers) or self.compression.diffs == "sparse"

    @property
    def needs_validation(self) -> bool:
        """Whether retraining has no images to test on but those that each client brings for it."""
        return self.scoring.retrains and self.scoring.folds == 1 and not self.evaluation.holdout

    @field_validator("scoring")
    @classmethod
    def _gant_needs_one_label(cls, given: ScoringSettings, info: ValidationInfo) -> ScoringSettings:
        if (data := info.data.get("data")) and data.task == "multi-label":
            return given.model_copy(update={"evidence": "none", "cross_check": False})
        return given

    @field_validator("scoring")
    @classmethod
    def _summary_is_within_the_budget(
        cls, given: ScoringSettings, info: ValidationInfo
    ) -> ScoringSettings:
        privacy = info.data.get("privacy")
        if privacy and privacy.epsilon and "epsilon" not in given.model_fields_set:
            return given.model_copy(update={"epsilon": float(f"{privacy.epsilon / 3:.3g}")})
        return given

    @field_validator("model")
    @classmethod
    def _known_model(cls, name: str, info: ValidationInfo) -> str:
        return check_model_name(name) if info.context else name

    @field_validator("weights")
    @classmethod
    def _exists(cls, path: str | None, info: ValidationInfo) -> str | None:
        if path and info.context and not (found := Path(path).expanduser()).exists():
            if path.lower() == IMAGENET:
                return IMAGENET
            raise ValueError(f"there is no file or run folder {found.absolute()}")
        return path
