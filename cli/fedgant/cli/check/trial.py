"""A few real training steps, and the time that an epoch would take at their pace."""

import math
import time
from collections.abc import Sequence
from functools import partial

import torch

from fedgant.cli.check.rehearsal import failing_as
from fedgant.cli.check.site import Site
from fedgant.client.training.loop import batches, train, warn_about_precision
from fedgant.client.training.views import Views, count_views, describe, describe_refusal
from fedgant.common.config.user_code import is_factory
from fedgant.common.data.images import Images
from fedgant.common.errors import InputError
from fedgant.common.models.convergence import Convergence
from fedgant.common.models.cut import NoCutError
from fedgant.common.models.devices import describe_device
from fedgant.common.plan import Plan
from fedgant.common.text import counted, format_duration
from fedgant.server.startup.preparation import Preparation

_SECONDS = 2
_MOST_STEPS = 20


def try_training(preparation: Preparation, site: Site, class_weights: Sequence[float]) -> str:
    settings, images = preparation.plan.training, site.images
    warn_about_precision(settings, preparation.classifier.device)
    tried, views, about_frozen = _try_views(preparation, images)
    time_steps = partial(_seconds_an_image, preparation, tried, views, class_weights)
    # The first step is slow, so it only says how many to time.
    first = time_steps(1) * settings.batch_size
    steps = max(1, min(int(_SECONDS / first), _MOST_STEPS))
    epoch = time_steps(steps) * len(images)
    return (
        f"Training works on {describe_device(preparation.classifier.device)}. An epoch of "
        f"{counted(len(batches(len(images), settings.batch_size)), 'step')} takes "
        f"{_roughly(epoch)}, and a round of {counted(settings.epochs, 'epoch')} "
        f"{_roughly(epoch * settings.epochs)}.{_audition(preparation.plan, site, epoch)}"
        f"{about_frozen}"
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
    once = _roughly((time.perf_counter() - start) / len(batch) * count * len(images))
    return batch, views, f" {describe(classifier, count, len(images))} That takes {once}."


def _audition(plan: Plan, site: Site, seconds_an_epoch: float) -> str:
    if plan.evidence == "none":
        return ""
    kept = len(site.auditioned)
    epoch = seconds_an_epoch * kept / len(site.images)
    if plan.audition.epochs != "auto":
        return f" The audition takes {_roughly(epoch * plan.audition.epochs)}."
    rule = Convergence(kept, plan.training.batch_size, len(plan.images.classes))
    return (
        f" The audition takes from {_roughly(epoch * 2 * rule.window)} to "
        f"{_roughly(epoch * rule.max_epochs)}, unless audition.epochs fixes its length."
    )


def _seconds_an_image(
    preparation: Preparation,
    images: Images,
    views: Views | None,
    class_weights: Sequence[float],
    most_steps: int,
) -> float:
    plan, starts = preparation.plan, list[float]()
    settings = plan.training.model_copy(update={"epochs": 1})
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(plan.seed))
    rows = order[: max(2, most_steps * settings.batch_size)]
    with failing_as("Training", settings.batch_size):
        (loss,) = train(
            preparation.classifier,
            images,
            settings,
            plan.seed,
            lambda: starts.append(time.perf_counter()),
            not is_factory(plan.model),
            rows=rows,
            class_weights=class_weights,
            views=views,
        )
    if not math.isfinite(loss):
        raise InputError(f"The training loss is {loss}. Lower training.lr, or check the model.")
    return (time.perf_counter() - starts[0]) / len(rows)


def _roughly(seconds: float) -> str:
    return f"about {format_duration(seconds)}" if seconds >= 1 else "under a second"
