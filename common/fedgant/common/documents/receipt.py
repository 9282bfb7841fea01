"""What a client keeps, to check later that a folder is the run it took part in."""

from pydantic import BaseModel

from fedgant.common.documents.amendment import Amendment
from fedgant.common.documents.spending import Spending


class Tested(BaseModel):
    """A model that a client has tested on its held-out images."""

    model: str
    value: float | None = None
    """Of the run's metric, once the coordinator has taken the sums."""


class FoldReports(BaseModel):
    """What a client has sent about one bundle of retrained models."""

    bundle_sha256: str
    sent: list[str] = []
    """The hash of each report that it began to send."""
    is_taken: bool = False


AUDITION_TEST, FINAL_TEST = "audition", "final"


class Receipt(BaseModel):
    """A client's record of the terms, and of what it sent and received."""

    run_id: str
    name: str
    terms: str
    """The settings, as the coordinator stated them when this client joined."""
    terms_sha256: str
    samples: int | None = None
    """The number of images that it joined with."""
    histogram: list[int] | None = None
    evidence: str | None = None
    """What it chose to send, in a run that leaves that to each client."""
    evidence_sha256: str | None = None
    """Of its sample batch or private summary."""
    diffs_sha256: dict[int, str] = {}
    """Of each diff that the coordinator took, by round. Round 0 is the audition."""
    sent: dict[int, list[str]] = {}
    """For each round that it was asked to train in, the hash of each diff that it began to send."""
    class_weights: list[float] | None = None
    """Those that the coordinator gave it to train with."""
    tested: dict[str, Tested] = {}
    """The tests whose sums it began to send, by the round's number, `audition` or `final`."""
    solos: dict[int, list[str]] = {}
    """For each fold, the hash of each solo model's diff that it began to send."""
    fold_reports: dict[int, FoldReports] = {}
    """By the number of each bundle that it was asked to test."""
    privacy: Spending | None = None
    """What it spends, in a private run."""
    amendments: list[Amendment] | None = None
    """Those that it was told of. None from a release that takes no notice of them."""
    model_sha256: str | None = None
    report_sha256: str | None = None
    """The report holds the hash of every other file of the final record."""
    key: str | None = None
    """The fingerprint of the coordinator's signing key. Without one, the receipt is unsigned."""
    key_from: str | None = None
    """`the invite`, `--coordinator-key` or `first use`."""
    signed: list[str] = []
    """The coordinator's signed statements. The other fields are only the client's own word."""
