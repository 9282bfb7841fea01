"""A few real training steps, and the time that an epoch would take at their pace."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from fedgant.cli.check.rehearsal import failing_as
from fedgant.cli.check.site import Site
from fedgant.client.training.linear_heads import WIDTH, LinearHead, SideBySide
from fedgant.client.training.loop import batches, train, warn_about_precision
from fedgant.client.training.private import PrivateSgd
from fedgant.client.training.views import Views, count_views, describe, describe_refusal
from fedgant.common.config.user_code import is_factory
from fedgant.common.data.images import Images
from fedgant.common.errors import InputError
from fedgant.common.models.convergence import Convergence
from fedgant.common.models.cut import NoCutError
from fedgant.common.models.devices import describe_device
from fedgant.common.plan import Plan
from fedgant.common.tensors.state_dicts import load_weights, snapshot
from fedgant.common.text import counted, format_duration
from fedgant.server.startup.preparation import Preparation

_SECONDS = 2
_MOST_STEPS = 20


@dataclass(frozen=True)
class Pace:
    """The seconds that training takes for each image of an epoch."""

    training: float
    retraining: float
    """For as many models as retraining takes `side_by_side`."""
    side_by_side: int
    about_frozen: str


def try_training(preparation: Preparation, images: Images, class_weights: Sequence[float]) -> Pace:
    plan, classifier = preparation.plan, preparation.classifier
    warn_about_precision(plan.training, classifier.device)
    tried, views, about_frozen = _try_views(preparation, images)

    def pace_of(together: SideBySide | None) -> float:
        timed = partial(_seconds_an_image, preparation, tried, views, together, class_weights)
        # The first step is slow, so it only says how many to time.
        first = timed(1) * plan.training.batch_size
        return timed(max(1, min(int(_SECONDS / first), _MOST_STEPS)))

    alone = pace_of(None)
    # A private client trains only its solo models, and those one at a time.
    if views and plan.retraining_folds and not plan.privacy.epsilon:
        weights = snapshot(classifier.model)
        head = LinearHead.find(classifier, preparation.frozen, views.features[:2])
        load_weights(classifier.model, weights)
        if head:
            return Pace(alone, pace_of(SideBySide(head, [weights])), WIDTH, about_frozen)
    return Pace(alone, alone, 1, about_frozen)


def describe_training(
    preparation: Preparation, site: Site, pace: Pace, max_audition_epochs: int
) -> str:
    settings, epoch = preparation.plan.training, pace.training * len(site.images)
    audition = _audition(preparation.plan, site, epoch, max_audition_epochs)
    return (
        f"Training works on {describe_device(preparation.classifier.device)}. An epoch of "
        f"{counted(len(batches(len(site.images), settings.batch_size)), 'step')} takes "
        f"{roughly(epoch)}, and a round of {counted(settings.epochs, 'epoch')} "
        f"{roughly(epoch * settings.epochs)}.{audition}{pace.about_frozen}"
    )


def _try_views(preparation: Preparation, images: Images) -> tuple[Images, Views | None, str]:
    """Gives the images to time the steps on, their kept features, and what to say of those."""
    if not preparation.frozen:
        return images, None, ""
    classifier, plan = preparation.classifier, preparation.plan
    batch = images.select(torch.arange(min(len(images), plan.training.batch_size)))
    try:
        count = count_views(classifier, preparation.frozen, plan, len(images))
        views, start = Views(classifier, batch.x, 1, plan.seed), time.perf_counter()
        views.compute(lambda: None)
    except NoCutError as refusal:
        return images, None, f" {describe_refusal(refusal)}"
    once = roughly((time.perf_counter() - start) / len(batch) * count * len(images))
    return batch, views, f" {describe(classifier, count, len(images))} That takes {once}."


def _audition(plan: Plan, site: Site, seconds_an_epoch: float, most: int) -> str:
    if plan.evidence == "none":
        return ""
    kept = len(site.auditioned)
    epoch = seconds_an_epoch * kept / len(site.images)
    if plan.audition.epochs == "auto" and not plan.privacy.epsilon:
        rule = Convergence(kept, plan.training.batch_size, len(plan.images.classes))
        most = min(most, rule.max_epochs)
        if most > 2 * rule.window:
            return (
                f" The audition of up to {most:,} epochs takes {roughly(epoch * most)}, or less if "
                "its loss levels off."
            )
    return f" The audition of {counted(most, 'epoch')} takes {roughly(epoch * most)}."


def _seconds_an_image(
    preparation: Preparation,
    images: Images,
    views: Views | None,
    together: SideBySide | None,
    class_weights: Sequence[float],
    most_steps: int,
) -> float:
    plan, starts = preparation.plan, list[float]()
    settings = plan.training.model_copy(update={"epochs": 1})
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(plan.seed))
    rows = order[: max(2, most_steps * settings.batch_size)]
    # Only one batch has features, and a single step of a head is too short to time.
    count = most_steps * len(rows) if views else len(rows)

    def before_step() -> None:
        starts.append(time.perf_counter())

    if plan.privacy.epsilon:
        repeated = settings.model_copy(update={"epochs": count // len(rows)})
        given = preparation.classifier, images, repeated, before_step, rows, class_weights, views
        losses = PrivateSgd(plan, len(rows)).train(*given)
    else:
        losses = train(
            preparation.classifier,
            images,
            settings,
            plan.seed,
            before_step,
            not is_factory(plan.model),
            rows=rows,
            epoch_size=count,
            class_weights=class_weights,
            views=views,
            together=together,
        )
    with failing_as("Training", settings.batch_size):
        *_, loss = losses
    if not math.isfinite(loss):
        raise InputError(f"The training loss is {loss}. Lower training.lr, or check the model.")
    return (time.perf_counter() - starts[0]) / count


def roughly(seconds: float) -> str:
    return f"about {format_duration(seconds)}" if seconds >= 1 else "under a second"
