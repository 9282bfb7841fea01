"""How far each audition got, by the losses that its client reports.

Nothing can check those, so they reach the warnings and the intervals, and never a share.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fedgant.common.documents.report import Notice
from fedgant.common.learning_task import SINGLE_LABEL
from fedgant.common.models.convergence import Convergence, fewest_epochs
from fedgant.common.plan import Plan
from fedgant.server.free_riders.checks import plausible_sizes
from fedgant.server.logic.state import State

_SIZES_TRIED = 32
"""From this many batches on, the window is always the same."""
_MOST_LOSS_LEFT = 0.5
"""As a part of the loss of guessing."""


@dataclass(frozen=True)
class Audition:
    """What an accepted audition's losses say."""

    epochs: int
    has_converged: bool
    is_undertrained: bool

    @classmethod
    def of(cls, losses: Sequence[float], plan: Plan, sizes: range) -> "Audition":
        """`sizes` are the numbers of images that its client may hold."""
        has_converged = _has_converged(losses, plan, sizes)
        images = sizes[len(sizes) // 2]
        kept = images - plan.sample_batch_size(images)
        # A client with few classes lowers its loss just by learning which, so the steps count too.
        has_few_steps = len(losses) < fewest_epochs(kept, plan.training.batch_size)
        most_loss = _MOST_LOSS_LEFT * SINGLE_LABEL.loss_of_guessing(len(plan.images.classes))
        is_undertrained = not has_converged and (has_few_steps or losses[-1] > most_loss)
        return cls(len(losses), has_converged, is_undertrained)


def auditions_of(state: State) -> dict[str, Audition]:
    return {
        name: Audition.of(
            client.audition.epoch_losses, state.plan_of(name), plausible_sizes(state, name)
        )
        for name, client in state.clients.items()
        # A private audition comes without its losses.
        if client.audition and client.has_auditioned and client.audition.epoch_losses
    }


def flags_on_length(auditions: dict[str, Audition], asked: int) -> dict[str, Notice]:
    """Flags the clients that trained on where another had to stop, as an older client does.

    Under an older coordinator nobody had to, so its runs have no such flag.
    """
    if not any(own.epochs == asked and not own.has_converged for own in auditions.values()):
        return {}
    return {
        name: Notice.of("audition-too-long", epochs=own.epochs, asked=asked)
        for name, own in auditions.items()
        if own.epochs > asked
    }


def earlier_flags(auditions: dict[str, Audition]) -> dict[str, Notice]:
    """Those of methods 1 to 7, under which an audition was meant to converge."""
    return {
        name: Notice.of("audition-not-converged", epochs=own.epochs)
        for name, own in auditions.items()
        if not own.has_converged
    }


def _has_converged(losses: Sequence[float], plan: Plan, sizes: range) -> bool:
    """Whether it converged, on any number of images that it may have trained on."""
    batch_size, set_aside = plan.training.batch_size, plan.sample_batch_size(sizes[-1])
    # Up to half of the rest may have been left out, as copies of shared images.
    fewest, most = max((sizes[0] - set_aside) // 2, 1), sizes[-1] - set_aside
    counts = [*range(fewest, most, batch_size)[:_SIZES_TRIED], most]
    rules = [Convergence(count, batch_size, len(plan.images.classes)) for count in counts]
    # Late in an `auto` audition, even a steady fall is small beside all that was gained.
    is_auto = plan.audition.epochs == "auto"
    return any((rule.is_reached if is_auto else rule.is_near)(losses) for rule in rules)
