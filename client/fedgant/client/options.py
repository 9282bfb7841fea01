"""What a client's own command line says, which is all that it allows the coordinator to ask."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedgant.common.config.user_code import ModelSource
from fedgant.common.errors import InputError
from fedgant.common.names import check_fingerprint
from fedgant.common.wire.channel import Destination

if TYPE_CHECKING:
    # These load torch, and a mistyped flag should be reported before that.
    from fedgant.client.training.loop import TrainingStep
    from fedgant.common.data.own import OwnData

DEFAULT_WAIT_SECONDS = 120.0
DEFAULT_MAX_EPSILON = 8.0
"""Far above this, a summary says so much about single images that it needs consent too."""


@dataclass(frozen=True)
class ClientOptions:
    """How one client takes part, and what it consents to send."""

    coordinator: Destination
    name: str | None = None
    data: "OwnData | None" = None
    validation: "OwnData | None" = None
    data_root: Path | None = None
    share_samples: bool = False
    shareable: "OwnData | None" = None
    """The only images that the sample batch may have."""
    share_models: bool = False
    max_samples: int | None = None
    max_rounds: int | None = None
    """None takes as many as the run has, now or once it is amended."""
    max_epsilon: float | None = None
    require_epsilon: float | None = None
    max_total_epsilon: float | None = None
    require_secure_aggregation: bool = False
    peers: Path | None = None
    withhold_scores: bool = False
    withhold_activity: bool = False
    model: ModelSource | None = None
    training_step: "TrainingStep | None" = None
    epochs: int | None = None
    device: str = "auto"
    state: Path | None = None
    states: Path | None = None
    """Where state folders are made and found, without `state`."""
    coordinator_key: str | None = None
    wait: float = DEFAULT_WAIT_SECONDS
    keeps_copies: bool = True
    """Whether it keeps its audition, latest diff and model, to replace damaged stored ones."""
    on_results: Callable[[Path], None] | None = None
    """Is given the state folder, once the model and the report are in it."""

    @property
    def allows_samples(self) -> bool:
        return self.share_samples or self.shareable is not None

    def __post_init__(self) -> None:
        check_fingerprint(self.coordinator_key, "--coordinator-key")
        if self.state and self.states:
            raise InputError("--state is one folder, and --states is a folder of them. Give one.")
        if self.shareable is not None and self.data is None:
            raise InputError(
                "--shareable goes with --data. For a leased shard, use --share-samples."
            )
        if self.validation is not None and self.data is None:
            raise InputError(
                "--validation goes with --data. A leased shard holds out the part that the run's "
                "evaluation.holdout gives."
            )
        if self.max_epsilon is not None and not self.max_epsilon >= 0:
            raise InputError(
                f"--max-epsilon is {self.max_epsilon}. Give a number from 0 up, such as 2."
            )
        for flag, limit in (
            ("require", self.require_epsilon),
            ("max-total", self.max_total_epsilon),
        ):
            if limit is not None and not 0 < limit < math.inf:
                raise InputError(f"--{flag}-epsilon is {limit}. Give a number above 0, such as 3.")
        if self.max_samples is not None and self.max_samples < 1:
            raise InputError(f"--max-samples is {self.max_samples}. Give a number from 1 up.")
        if self.max_rounds is not None and self.max_rounds < 1:
            raise InputError(f"--max-rounds is {self.max_rounds}. Give a number from 1 up.")
