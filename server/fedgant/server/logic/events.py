"""Everything that can happen in a run. The store keeps these, so their fields are its format.

Models, diffs, evidence and sketches are named by the SHA-256 of their files.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedgant.common.documents.amendment import Value
from fedgant.common.documents.spending import Spending
from fedgant.common.documents.status import Contribution
from fedgant.common.metrics import MetricValues
from fedgant.common.plan import Choice

AUDITION = 0
"""The round number under which an audition is pushed."""


class Record(BaseModel):
    """The base of what is stored as JSON, such as the events and the charter."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Diff(Record):
    """A stored diff: its file's hash, and the figures that are known of it."""

    file: str
    size: int
    norm: float
    epoch_losses: tuple[float, ...]
    base_accuracy: float | None
    """A run that protects its clients' diffs has neither of these two."""
    base_norm: float | None = None
    """Of the model that it was trained from. Formats 1 and 2 have none, and nor has a masked diff,
    whose own norm is unknown and given as 0."""


class Inspection(Record):
    """Measurements of the part of a diff that nothing its client already had can explain."""

    novelty: float
    """Its length, as a part of the diff's."""
    pattern: float | None
    """How far it is from noise, in standard deviations. None where that cannot be told."""


class Publication(Record):
    """With sparse downloads: the file of changes that turns one published model into the next."""

    before: str
    changes: str
    after: str


class StoredSums(Record):
    """How a model did on one client's held-out images: the file of sums, and figures in brief."""

    file: str
    value: float | None
    """Of the run's metric."""
    gain_interval: tuple[float, float] | None = None


class RunStarted(Record):
    """A coordinator has started. It is the first event, and the first after each resume."""

    kind: Literal["run-started"] = "run-started"
    at: float


class DeadlinesMoved(Record):
    """The coordinator was not serving for so many seconds, or its clock was set by that much."""

    kind: Literal["deadlines-moved"] = "deadlines-moved"
    seconds: float
    """Negative for a clock that was set back."""
    at: float


class ClientJoined(Record):
    """A client has joined, or a new process has taken over its seat."""

    kind: Literal["client-joined"] = "client-joined"
    name: str
    ticket_hash: str
    samples: int
    shard: int | None = None
    fingerprint: str | None = None
    afresh: bool = False
    """It has come back with other data, and all that it sent before is forgotten."""
    evaluates: bool = False
    """It has held-out images."""
    choice: Choice | None = None
    """What it sends, if the run leaves the evidence to each client."""
    max_rounds: int = Field(default=0, exclude_if=lambda most: not most)
    """The most rounds that it does. 0 is the planned number, which older clients keep to."""


class TermsRefused(Record):
    """A client will not join with this setting as it is. It is kept only for the status."""

    kind: Literal["terms-refused"] = "terms-refused"
    name: str | None
    setting: str
    """Its key. Empty if the client could not read the settings, and `data` if its data failed."""

    def describe(self) -> str:
        if self.setting == "data":
            return f"{self.name or 'a client'} has stopped at a problem with its data"
        what = self.setting or "settings, and may need an upgrade"
        return f"{self.name or 'a client'} has refused this run's {what}"


class SpendingDeclared(Record):
    """A client of a private run has stated its noise, and the epsilon that follows from it."""

    kind: Literal["spending-declared"] = "spending-declared"
    name: str
    spending: Spending


class HistogramReceived(Record):
    kind: Literal["histogram-received"] = "histogram-received"
    name: str
    counts: tuple[int, ...]


class SamplesReceived(Record):
    kind: Literal["samples-received"] = "samples-received"
    name: str
    file: str
    class_groups: tuple[int, ...] = ()
    """How many groups each class's images come from. Empty for data without groups."""


class SummaryReceived(Record):
    kind: Literal["summary-received"] = "summary-received"
    name: str
    file: str
    histogram: tuple[int, ...]
    """Estimated from the summary's noisy counts."""


class ClassWeightsSet(Record):
    """The clients' counts have settled balanced class weights, so training can begin."""

    kind: Literal["class-weights-set"] = "class-weights-set"
    weights: tuple[float, ...]
    at: float


class DiffAccepted(Record):
    kind: Literal["diff-accepted"] = "diff-accepted"
    name: str
    round: int
    diff: Diff


class DiffRejected(Record):
    kind: Literal["diff-rejected"] = "diff-rejected"
    name: str
    round: int
    reason: str


class DiffExcluded(Record):
    """An accepted diff is left out, since it proved far larger than the others of its round."""

    kind: Literal["diff-excluded"] = "diff-excluded"
    name: str
    reason: str


class PushIgnored(Record):
    """Something that a client sent did not count. It is kept only for the status."""

    kind: Literal["push-ignored"] = "push-ignored"
    name: str
    round: int
    fault: str
    """Only the first of each is kept for a client and round."""
    reason: str


class RoundOpened(Record):
    """A round has opened for the picked clients. Opening round 1 closes the auditions."""

    kind: Literal["round-opened"] = "round-opened"
    picked: tuple[str, ...]
    at: float


class StandInsPicked(Record):
    """More clients for an open round that cannot reach its quorum. Their deadline is their own."""

    kind: Literal["stand-ins-picked"] = "stand-ins-picked"
    picked: tuple[str, ...]
    at: float


class MaskingAnswered(Record):
    """A client has answered the open stage of secure aggregation, other than with its diff."""

    kind: Literal["masking-answered"] = "masking-answered"
    name: str
    file: str
    basis: str = ""
    """With its keys: the hash of what it has trained from."""


class RosterFixed(Record):
    """The clients that have sent keys are to mask with each other. Nobody else can any more."""

    kind: Literal["roster-fixed"] = "roster-fixed"
    weights: dict[str, float]
    threshold: int
    at: float


class MaskingAdvanced(Record):
    """The open stage takes no more answers, and the next one opens."""

    kind: Literal["masking-advanced"] = "masking-advanced"
    at: float


class UnmaskingDeclined(Record):
    """A client whose masked diff is in the sum does not help to unmask that."""

    kind: Literal["unmasking-declined"] = "unmasking-declined"
    name: str
    reason: str


MaskingEvent = MaskingAnswered | RosterFixed | MaskingAdvanced | UnmaskingDeclined


class RoundSealed(Record):
    """The round takes no more diffs."""

    kind: Literal["round-sealed"] = "round-sealed"


class RoundClosed(Record):
    """A round's diffs are aggregated, and there is a new global model."""

    kind: Literal["round-closed"] = "round-closed"
    model: str
    evaluation: MetricValues | None
    """On the test set, if the run has one."""
    bytes_down: int = 0
    """Of the models that clients pulled in the round. The ledger fills it in, and `at` too."""
    at: float = 0.0
    inspections: dict[str, Inspection] = {}
    sketches: str | None = None
    """What later rounds' diffs are compared with."""
    corrected: dict[str, str] = {}
    """With SCAFFOLD and auditions: each diff with its correction, for the client's last model."""
    server_state: dict[str, str] = {}
    """The files of all that the coordinator carries to the next round, by what each holds."""
    publication: Publication | None = None
    train_loss: float | None = None
    client_accuracy: float | None = None
    """With secure aggregation, these two means come with the sum."""


class EvaluationOpened(Record):
    """The clients with held-out images are to test the latest round's model, or the final one."""

    kind: Literal["evaluation-opened"] = "evaluation-opened"
    final: bool
    at: float


class SumsReceived(Record):
    """A client has answered the open evaluation or, for round 0, tested its audition model."""

    kind: Literal["sums-received"] = "sums-received"
    name: str
    round: int
    sums: StoredSums | None
    """None if they were unusable."""


class EvaluationClosed(Record):
    kind: Literal["evaluation-closed"] = "evaluation-closed"
    value: float | None
    """The run's metric on the images of all who answered."""
    comparable: float | None
    """The best earlier round's, plus this one's lead on the clients that tested both."""
    at: float = 0.0
    """The ledger fills it in."""


class SoloReceived(Record):
    """A client has sent the diff of the model that it trained alone, without one fold."""

    kind: Literal["solo-received"] = "solo-received"
    name: str
    fold: int
    file: str


class SoloRejected(Record):
    kind: Literal["solo-rejected"] = "solo-rejected"
    name: str
    reason: str


class RetrainingOpened(Record):
    """The rounds and their tests are over. Clients that lack solo models are to send them."""

    kind: Literal["retraining-opened"] = "retraining-opened"
    is_cheap: bool
    """Only a head on a frozen backbone is trained, so more coalitions can be afforded."""
    at: float


class BundleOpened(Record):
    """Some coalitions are to be trained side by side. The first bundle settles the members."""

    kind: Literal["bundle-opened"] = "bundle-opened"
    fold: int
    coalitions: tuple[int, ...]
    """By slot. Bit k of each is set if member k is in it."""
    clients: tuple[str, ...]
    """Those that are there to train and test."""
    file: str
    at: float = 0.0
    """The ledger fills it in, in the next two as well."""


class BundleAveraged(Record):
    """A round of the open bundle is over."""

    kind: Literal["bundle-averaged"] = "bundle-averaged"
    file: str
    lost: tuple[int, ...] = ()
    """The slots that lacked a diff, or have diverged."""
    copying: dict[str, tuple[float, ...]] = {}
    """By client: the sums by which free_riders/copying.py judges its diffs."""
    at: float = 0.0


class BundleClosed(Record):
    """The open bundle takes no more reports."""

    kind: Literal["bundle-closed"] = "bundle-closed"
    at: float = 0.0


class BundleAnswered(Record):
    """A client has sent its diffs for the open bundle's round or, after the last, its report."""

    kind: Literal["bundle-answered"] = "bundle-answered"
    name: str
    file: str | None
    """None if it was unusable."""
    reason: str = ""


class BundleDropped(Record):
    """A file of this bundle is damaged, so its coalitions are trained again."""

    kind: Literal["bundle-dropped"] = "bundle-dropped"
    number: int


class RetrainingEnded(Record):
    kind: Literal["retraining-ended"] = "retraining-ended"
    is_cut_short: bool = False
    """The operator has ended it, and an open bundle is dropped."""


class SettingsAmended(Record):
    """The operator has changed these settings, all at once. The terms stay as they are."""

    kind: Literal["settings-amended"] = "settings-amended"
    values: dict[str, Value]
    """The new ones, by key."""
    at: float


class ClientRevoked(Record):
    """The operator has shut out a client that had joined, whether or not it had an invite."""

    kind: Literal["client-revoked"] = "client-revoked"
    name: str
    at: float


class ClientReadmitted(Record):
    kind: Literal["client-readmitted"] = "client-readmitted"
    name: str
    at: float


AmendingEvent = SettingsAmended | ClientRevoked | ClientReadmitted


class RunStopped(Record):
    """The run ends early. An open round past `last_round` is dropped."""

    kind: Literal["run-stopped"] = "run-stopped"
    last_round: int
    cause: Literal["operator", "patience"] = "operator"


class RunScored(Record):
    """The results are written. A run without scores has no contributions."""

    kind: Literal["run-scored"] = "run-scored"
    contributions: tuple[Contribution, ...] = ()
    notes: tuple[str, ...] = ()
    report_sha256: str | None = None
    """Older releases did not store it."""
    warnings: tuple[str, ...] = ()
    """About the model."""


class ResultsCollected(Record):
    kind: Literal["results-collected"] = "results-collected"
    name: str


class RunFinished(Record):
    """The clients have collected the results, or had their time to."""

    kind: Literal["run-finished"] = "run-finished"


class RunFailed(Record):
    kind: Literal["run-failed"] = "run-failed"
    reason: str


Event = Annotated[
    RunStarted
    | DeadlinesMoved
    | ClientJoined
    | TermsRefused
    | SpendingDeclared
    | HistogramReceived
    | SamplesReceived
    | SummaryReceived
    | ClassWeightsSet
    | DiffAccepted
    | DiffRejected
    | DiffExcluded
    | PushIgnored
    | RoundOpened
    | StandInsPicked
    | MaskingEvent
    | RoundSealed
    | RoundClosed
    | EvaluationOpened
    | SumsReceived
    | EvaluationClosed
    | SoloReceived
    | SoloRejected
    | RetrainingOpened
    | BundleOpened
    | BundleAnswered
    | BundleAveraged
    | BundleClosed
    | BundleDropped
    | RetrainingEnded
    | AmendingEvent
    | RunStopped
    | RunScored
    | ResultsCollected
    | RunFinished
    | RunFailed,
    Field(discriminator="kind"),
]
