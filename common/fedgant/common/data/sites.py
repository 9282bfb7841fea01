"""The checks on all the data that one machine can see: whether it reads, splits and stays apart."""

from collections.abc import Sequence

import numpy as np

from fedgant.common import logs
from fedgant.common.data import partitions
from fedgant.common.data.groups import Identities, has_groups
from fedgant.common.data.holdout import held_out_of_site, left_out_for_validation
from fedgant.common.data.images import Images, Source, check_sources
from fedgant.common.data.own import OwnData, open_own, open_site
from fedgant.common.data.sample_batch import warn_of_too_few_groups
from fedgant.common.data.site_names import title
from fedgant.common.errors import DataError, noted_in
from fedgant.common.names import shard_name
from fedgant.common.plan import Plan

_logger = logs.get_logger(__name__)


def check_sites(
    sites: Sequence[OwnData],
    plan: Plan,
    validation: Sequence[OwnData | None] = (),
    test: Images | None = None,
) -> None:
    """Checks and splits every site's data as its client will, and reports all problems at once.

    It decodes every image, which also fills the disk cache. `validation` has one for each site.
    """
    problems: list[str] = []
    trained, held = list[tuple[str, Identities]](), list[tuple[str, Identities]]()
    for site, given in zip(sites, validation or [None] * len(sites), strict=True):
        with noted_in(problems):
            images = open_site(site, plan.images).load()
            if not (plan.holdout or validation or test or has_groups(images.groups)):
                continue
            identities, is_left_out = Identities.of(images), np.zeros(len(images), bool)
            if given is not None:
                held_out = open_own(given, plan.images, "validation").load()
                is_left_out = left_out_for_validation(
                    images, held_out, plan, title(site), title(given)
                )
                held.append((title(site), Identities.of(held_out)))
            elif plan.holdout:
                is_left_out = held_out_of_site(images, plan, title(site))
                held.append((title(site), identities.select(is_left_out)))
            trained.append((title(site), identities.select(~is_left_out)))
            count = plan.sample_batch_size(int((~is_left_out).sum()))
            if count and has_groups(images.groups):
                warn_of_too_few_groups(images.part(~is_left_out), count, title(site))
    if problems:
        raise DataError(problems)
    if test:
        _warn_of_test_images(Identities.of(test), trained)
    _warn_of_copies_elsewhere(held, trained)


def check_shards(
    shards: Sequence[Source], plan: Plan, test: Images | None, name: str
) -> tuple[int, ...]:
    """Checks the shards of one set, and gives how many images each trains on."""
    sizes, trained = list(map(len, shards)), list[Identities]()
    whole_groups = plan.sharding and plan.sharding.whole_groups

    def split(shard: int, images: Images) -> None:
        is_trained_on = ~partitions.held_of_shard(images, shard, plan.holdout, plan.seed)
        sizes[shard] = int(is_trained_on.sum())
        if whole_groups:
            count = plan.sample_batch_size(sizes[shard])
            warn_of_too_few_groups(images.part(is_trained_on), count, shard_name(shard))
        if test:
            trained.append(Identities.of(images).select(is_trained_on))

    check_sources(shards, split if plan.holdout or whole_groups or test else None)
    if test:
        _warn_of_test_images(Identities.of(test), [(name, Identities.join(trained))])
    return tuple(sizes)


def _warn_of_test_images(test: Identities, trained: Sequence[tuple[str, Identities]]) -> None:
    for name, identities in trained:
        if shared := int(test.also_in(identities).sum()):
            _logger.warning(
                f"Warning: {shared:,} of the {len(test.pixels):,} images of data.test are among "
                f"the training images of {name}, or have a patient id that is. The test figures "
                "will be too good. Take them out of one of the two, or give different patients "
                "different ids."
            )


def _warn_of_copies_elsewhere(
    held: Sequence[tuple[str, Identities]], trained: Sequence[tuple[str, Identities]]
) -> None:
    """It goes by pixels alone, since two sites may give one id to different patients."""
    if not held:
        return
    pixels = np.unique(Identities.join([identities for _, identities in trained]).pixels)
    for name, identities in held:
        if shared := int(np.isin(identities.pixels, pixels[pixels >= 0]).sum()):
            _logger.warning(
                f"Warning: another site trains on {shared:,} of the {len(identities.pixels):,} "
                f"held-out images of {name}, so the figures on them will be too good. Keep each "
                "patient at one site."
            )
