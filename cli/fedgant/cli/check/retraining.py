"""A site's folds, and what scoring by retraining would cost at its pace."""

import numpy as np

from fedgant.cli.check.site import Site
from fedgant.cli.check.trial import Pace, roughly
from fedgant.cli.output.terminal import say
from fedgant.common import logs
from fedgant.common.config.settings import Settings
from fedgant.common.data.folds import Folds
from fedgant.common.plan import Plan
from fedgant.common.text import counted, format_duration, listed
from fedgant.server.logic.retraining_cost import retraining_cost, solo_rounds
from fedgant.server.startup.cost import describe_bytes, describe_models, model_size
from fedgant.server.startup.preparation import Preparation

_logger = logs.get_logger(__name__)


def show_folds(site: Site, plan: Plan) -> None:
    folds = Folds.of_run(site.images, site.held_out, plan)
    classes, numbers = plan.images.classes, range(folds.count)
    sizes = [len(folds.test_set(fold)[0]) for fold in numbers]
    counts = np.array([folds.histogram(fold, len(classes)) for fold in numbers])
    if present := np.flatnonzero(counts.sum(0)).tolist():
        rarest = min(present, key=lambda label: counts[:, label].sum())
        images, cases = (listed(map("{:,}".format, row), 10) for row in (sizes, counts[:, rarest]))
        say(
            f"Retraining tests on {counted(folds.count, 'fold')} of {images} images, with {cases} "
            f"of its rarest class, {classes[rarest]}."
        )
    for warning in folds.warnings(classes):
        _logger.warning(f"Warning about {site.name}: {warning}")


def show_cost(preparation: Preparation, settings: Settings, pace: Pace, images: int) -> None:
    """`images` is the number that the site trains on."""
    size = model_size(settings, preparation.classifier, preparation.frozen)
    cost = retraining_cost(settings, size, pace.side_by_side)
    seconds = cost.rounds * settings.training.epochs * images * pace.retraining
    say(
        f"{describe_models(settings, cost)} If the slowest client trains on "
        f"{counted(images, 'image')} at this machine's pace, that takes {roughly(seconds)}, plus "
        f"the transfers. {describe_bytes(cost)}"
    )
    epochs = solo_rounds(settings) * settings.training.epochs
    if (alone := epochs * images * pace.training) > settings.audition.timeout / 2:
        _logger.warning(
            f"Warning: the solo models take {roughly(alone)}, and round 1 waits for them only for "
            f"audition.timeout ({format_duration(settings.audition.timeout)}). A client that is "
            "slower trains them after the rounds, and is flagged. Raise that setting."
        )
