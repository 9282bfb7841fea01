"""What a client is told about a run. The rest of the config stays with the coordinator."""

import json
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from fedgant.common.config.data import Augment, DataName, Partition, TaskName, Window
from fedgant.common.config.privacy import PrivacySettings
from fedgant.common.config.section import Section
from fedgant.common.config.settings import (
    MAX_COALITIONS,
    MAX_FOLDS,
    WITH_SUMMARIES,
    AuditionSettings,
    CompressionSettings,
    Evidence,
    TrainingSettings,
)
from fedgant.common.text import counted

MIN_SAMPLES = 8
"""The fewest images that a client may hold: enough for an eighth of them to be one."""

OutputKind = Literal["logits", "probabilities"]

_ALWAYS_SENT: Any = {
    "images": {"mean", "std", "augment"},
    "sharding": {"partition"},
    "training": {"epochs", "batch_size", "lr", "momentum", "threads"},
    "audition": {"epochs", "lr", "momentum", "timeout"},
}
"""The keys that are sent even at their defaults. All released clients know them, so add none."""


class ImageSpec(Section):
    """The classes, and the form in which the model takes images."""

    classes: tuple[str, ...]
    shape: tuple[int, int, int]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    augment: Augment = False
    output: OutputKind = "logits"
    """What the model gives. It is found when a run is created, and fixed from then on."""
    window: Window | None = None
    task: TaskName = "single-label"

    @property
    def is_multi_label(self) -> bool:
        return self.task == "multi-label"


class Sharding(Section):
    """How one data set is split, so that each client can cut its shard from its own copy."""

    data: DataName
    train: str | None
    """For custom data, its path below the client's --data-root."""
    limit: int | None
    partition: Partition
    shards: int
    fingerprint: str
    """Of the labels in use, to tell whether a copy is the same."""
    whole_groups: bool = False
    """Whether the limit and the partition keep each group whole. A run may be older than that."""


class Choice(Section):
    """What one client sends in a run whose evidence is `any`."""

    evidence: Literal["samples", "private", "none"]
    max_samples: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _count_goes_with_samples(self) -> Self:
        if (self.evidence == "samples") != bool(self.max_samples):
            raise ValueError("max_samples is given exactly when the evidence is samples")
        return self

    def __str__(self) -> str:
        words = {
            "samples": f"up to {counted(self.max_samples, 'sample')}",
            "private": "a private summary",
            "none": "neither samples nor a summary",
        }
        return words[self.evidence]


class Plan(Section):
    """The part of a run's settings that a client needs in order to train."""

    run_id: str
    seed: int
    model: str
    images: ImageSpec
    sharding: Sharding | None
    """Null when every client brings its own data."""
    rounds: int
    training: TrainingSettings
    audition: AuditionSettings
    evidence: Evidence
    samples_per_client: int
    epsilon: float | None = Field(default=None, gt=0)
    """Of a private summary, and null where none may be sent."""
    compression: CompressionSettings = CompressionSettings()
    holdout: float = Field(default=0.0, ge=0, le=0.5)
    share_scores: bool = True
    retraining_folds: int = Field(default=0, ge=0, le=MAX_FOLDS)
    """0 in a run that is not scored by retraining."""
    privacy: PrivacySettings = PrivacySettings()
    tests_rounds: bool = False
    """In a private run: whether each round's model is tested, and not just the final one."""
    fold_models: int = Field(default=0, ge=0, le=MAX_COALITIONS + 1)
    """In a private run: the most models that are tested on one fold."""

    @model_validator(mode="after")
    def _epsilon_goes_with_private(self) -> Self:
        if (self.evidence in WITH_SUMMARIES) != (self.epsilon is not None):
            raise ValueError("epsilon is given exactly when the evidence may be private")
        return self

    def to_wire(self) -> str:
        """The plan as JSON. Older clients refuse unknown keys, so newer ones go only if used."""
        sent = self.model_dump(mode="json", exclude_defaults=True)
        for section, always in self.model_dump(mode="json", include=_ALWAYS_SENT).items():
            sent[section] = always and sent[section] | always
        return json.dumps(sent)

    def narrowed(self, choice: Choice | None) -> Self:
        """The plan as it holds for one client, if the run leaves the evidence to each.

        For one that sends none the evidence stays `any`, since it still auditions.
        """
        if choice is None:
            return self
        changes: dict[str, object] = {
            "evidence": "any" if choice.evidence == "none" else choice.evidence,
            "epsilon": self.epsilon if choice.evidence == "private" else None,
            "samples_per_client": min(choice.max_samples, self.samples_per_client),
        }
        return self.model_copy(update=changes)

    @property
    def has_public_shards(self) -> bool:
        return self.sharding is not None and self.sharding.data != "custom"

    @property
    def balances_classes(self) -> bool:
        return self.training.class_weights == "balanced"

    @property
    def needs_class_counts(self) -> bool:
        """A private run's reports on a fold weigh the classes by them too."""
        return self.balances_classes or bool(self.fold_models)

    @property
    def given_class_weights(self) -> tuple[float, ...]:
        """By class, if the settings list them. Balanced ones wait for the clients' counts."""
        if not isinstance(given := self.training.class_weights, dict):
            return ()
        return tuple(given.get(name, 1.0) for name in self.images.classes)

    def sample_batch_size(self, images_held: int) -> int:
        return min(self.samples_per_client, images_held // 8) if self.evidence == "samples" else 0
