"""report.json as objects. Accuracies and shares are fractions, and what does not apply is None."""

import json
from os import PathLike
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, model_validator

from fedgant.common.documents.amendment import Amendment
from fedgant.common.documents.evaluation import Evaluation, ReportPart
from fedgant.common.documents.spending import Spending
from fedgant.common.documents.status import RoundStatus
from fedgant.common.documents.strict_json import RepeatedKeyError, parse_json
from fedgant.common.errors import InputError
from fedgant.common.limits import MAX_REPORT_BYTES


class Notice(ReportPart):
    """A note or a flag as data, which stays the same when its sentence is reworded."""

    code: str
    parameters: dict[str, Any]

    @classmethod
    def of(cls, code: str, **parameters: object) -> Self:
        return cls(code=code, parameters=parameters)


class SkippedDiffs(ReportPart):
    """Diffs for which a free-rider check was left out or relaxed, for the same reason."""

    reason: str
    diffs: int
    clients: tuple[str, ...]


class FreeRiderCheck(ReportPart):
    """How much of the run one free-rider check has covered."""

    check: str
    checked: int
    """The number of the rounds' accepted diffs that it was applied to."""
    skipped: tuple[SkippedDiffs, ...]


class ClientResult(ReportPart):
    """One client's scores. Each list by class follows `Report.images.classes`."""

    name: str
    samples: int
    """Its number of images. With private evidence or `privacy.epsilon`, that is a noisy count."""
    share: float | None = None
    """The fraction to pay by."""
    share_interval: tuple[float, float] | None = None
    """Where the share would probably lie if it could be measured exactly."""
    payout: str | None = None
    """Its part of `scoring.budget`, as a decimal string."""
    payout_interval: tuple[str, str] | None = None
    """The share's interval in money."""
    reason: str | None = None
    """Why it has this share, in plain words."""
    owner: str | None = None
    """The member that it is scored as, if `scoring.owners` names it. The values are then those of
    all the owner's clients together."""
    evidence: str | None = None
    """With `scoring.evidence: any`, what it sent: `samples`, `private` or `none`."""
    privacy: Spending | None = None
    """With `privacy.epsilon`, its guarantee, as it has stated that itself."""
    measured_share: float | None = None
    """Its share before `scoring.base` and `scoring.max_share`."""
    shapley: float | None = None
    """What it adds to the others' value, on average."""
    value_alone: float | None = None
    """What it reaches alone, as `Report.value_metric` measures that."""
    value_without: float | None = None
    """What all the others reach without it."""
    class_values_alone: list[float | None] | None = None
    """The same two for each class."""
    class_values_without: list[float | None] | None = None
    rounds_picked: int
    rounds_credited: int | None = None
    rounds_faked: int | None = None
    participation: float | None = None
    """The part of its contribution that counts, after rounds lost or joined too late for."""
    uncredited_rounds: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """The rounds in which its diff was `missing`, `zero`, a `copy` or `noise`."""
    audition_accuracy: float | None = None
    """Of its audition model alone, on the generated test set."""
    share_on_test_data: float | None = None
    """With `scoring.cross_check`, its share on real test images."""
    gant: float | None = None
    """The paper's score, which ranks clients. `scoring.local_model` makes it one of these two."""
    gant_audition: float | None = None
    gant_last_round: float | None = None
    class_coverage: float | None = None
    """The fraction of all classes that it holds."""
    class_fractions: list[float] | None = None
    """The fraction of its images in each class."""
    class_accuracy_audition: list[float | None] | None = None
    class_accuracy_last_round: list[float | None] | None = None
    flags: tuple[str, ...] = ()
    """Anything amiss with this client, in words."""
    flag_codes: tuple[Notice, ...] = ()
    """The same flags as data."""


class ImageFormat(ReportPart):
    """The classes, and the form in which the model takes images.

    The model takes `(pixels / 255 - mean) / std`, and gives one logit for each class.
    """

    classes: tuple[str, ...]
    shape: tuple[int, int, int]
    """Channels, height and width."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    augment: bool | tuple[str, ...] = False
    output: str = "logits"
    """`probabilities` for a model that ends in softmax, whose logarithms are then the logits. In
    a multi-label run it ends in a sigmoid, and the logits are the log odds."""
    window: tuple[float, float] | None = None
    """The stored values that become the pixels 0 and 255."""
    task: str = "single-label"
    """With `multi-label`, each logit is for its class alone, and a sigmoid gives its chance."""

    @property
    def is_multi_label(self) -> bool:
        return self.task == "multi-label"


class Report(ReportPart):
    """The result of a run."""

    run_id: str
    fedgant_version: str
    date: str | None = None
    """The day on which the last round closed, in UTC, as in 2026-01-31. Older reports lack it."""
    official: bool = True
    """False for a result that was scored with other settings than the clients joined under."""
    model_sha256: str
    terms_sha256: str | None = None
    """Of the settings that the clients joined under."""
    settings: dict[str, Any]
    """As the clients joined under them, less the coordinator's paths."""
    amendments: tuple[Amendment, ...] = Field(default=(), exclude_if=lambda given: not given)
    """What the operator changed on the way. A report without any lacks the key."""
    images: ImageFormat
    rounds: tuple[RoundStatus, ...]
    clients: tuple[ClientResult, ...]
    value_metric: str | None = None
    """What the values measure. With `retraining` it is a metric of retrained models on the clients'
    own images, and with `votes` the balanced accuracy of a vote on generated images."""
    value_together: float | None = None
    """What all members reach together."""
    value_at_start: float | None = None
    """What is reached with no member: the starting model's value or, with `votes`, a guess's."""
    class_values_together: list[float | None] | None = None
    """For each class, the part of its images that all members together get right."""
    class_cases: list[float] | None = None
    """For each class, the number of real cases that those values rest on."""
    test_set_sizes: tuple[int, ...] | None = None
    """The number of generated test images in each class."""
    near_copies: int | None = None
    """How many of them are close to a shared sample."""
    notes: tuple[str, ...] = ()
    """What a reader of the scores should know, in words."""
    note_codes: tuple[Notice, ...] = ()
    """The same notes as data."""
    advice: tuple[str, ...] = ()
    """What the operator can do about the notes and flags."""
    free_rider_checks: tuple[FreeRiderCheck, ...] = ()
    class_weights: tuple[float, ...] | None = None
    """By class, as `training.class_weights` came out."""
    evaluation: Evaluation | None = None
    """How good the model is."""
    files: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of the model and of each file of evidence."""

    @property
    def has_local_layers(self) -> bool:
        """Whether each site has its own model. `model_sha256` is then that of the shared layers."""
        training = self.settings.get("training")
        return isinstance(training, dict) and bool(training.get("local_layers"))

    @model_validator(mode="after")
    def _one_figure_for_each_class(self) -> Self:
        lists = [
            by_class
            for c in self.clients
            for by_class in (
                c.class_fractions,
                c.class_accuracy_audition,
                c.class_accuracy_last_round,
                c.class_values_alone,
                c.class_values_without,
            )
        ]
        lists += [self.class_values_together, self.class_cases]
        expected = len(self.images.classes)
        if any(x is not None and len(x) != expected for x in [*lists, self.test_set_sizes]):
            raise ValueError("a list by class does not have one figure for each class")
        return self

    @model_validator(mode="after")
    def _evaluation_fits_the_classes(self) -> Self:
        classes, is_multi_label = len(self.images.classes), self.images.is_multi_label
        sets = (self.evaluation.pooled, self.evaluation.test) if self.evaluation else ()
        if not all(metrics.fits(classes, is_multi_label) for metrics in sets if metrics):
            raise ValueError("the evaluation's figures do not fit the classes")
        return self


def encode_report(report: Report) -> bytes:
    """The content of report.json."""
    return f"{json.dumps(report.model_dump(mode='json'), indent=2, allow_nan=False)}\n".encode()


def read_report(path: str | PathLike[str]) -> Report:
    """Reads a report.json, or the one in a run folder, an export or a client's state folder."""
    given = Path(path).expanduser()
    file = given / "report.json" if given.is_dir() else given
    try:
        if file.stat().st_size > MAX_REPORT_BYTES:
            raise InputError(f"{file} is over {MAX_REPORT_BYTES >> 20} MiB, so it is no report.")
        report = Report.model_validate_json(content := file.read_bytes())
        parse_json(content)
        return report
    except RepeatedKeyError as error:
        raise InputError(f"{file} is not a fedgant report ({error}).") from None
    except OSError as error:
        raise InputError(
            f"Cannot read {file}: {error.strerror}. Give the folder of a finished run, an export "
            "or a client's state folder."
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InputError(f"{file} is not a fedgant report ({cause:.200}).") from None
