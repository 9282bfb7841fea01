"""The settings that protect the clients' data."""

from pydantic import Field

from fedgant.common.config.section import Section

DEFAULT_DELTA = 1e-5


def private_audition_epochs(rounds: int, epochs: int) -> int:
    """For `auto`. Each of them makes the rounds noisier, and no loss may say when to stop."""
    return max(rounds * epochs // 2, 1)


def private_solo_rounds(rounds: int, folds: int) -> range:
    """Those that a solo model trains. All folds' models then cost an image what the rounds do."""
    return range(1, rounds + 1, max(folds - 1, 1))


class PrivacySettings(Section):
    epsilon: float | None = Field(default=None, ge=0.05, le=1e6)
    """A number, such as 3, makes the run differentially private, with this one limit for all that a
    client sends. Lower is more private, and gives a worse model."""
    delta: float = Field(default=DEFAULT_DELTA, ge=1e-12, le=0.01)
    """The guarantee's second figure. Keep it well below 1 over a site's number of images."""
    max_grad_norm: float = Field(default=1.0, ge=1e-6, le=1e6)
    """With `epsilon`: each image's gradient is cut back to this length."""
    secure_aggregation: bool = False
    """Clients mask their diffs, so that the coordinator can read only the sum of three or more."""
    show_class_counts: bool = True
    """False keeps each client's class counts and label mix from the other members."""
