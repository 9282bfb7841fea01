"""Who holds what in each suite, and the fresh images that its truth is tested on."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from benchmarks.scores.data_sets import open_data_set
from benchmarks.scores.federations import CLASSES, mislabelled, spoil
from benchmarks.scores.measured.looks import BROKEN, FROG, LOOKS, VIEWS, enlarged, pool
from fedgant.common.data.images import Images

FAULTS = ("random labels", "broken camera", "shifted labels", "60% wrong labels")
_SPOILT_TESTS = 2000


@dataclass(frozen=True)
class Site:
    data: Images
    """What its model reads: pixels for the CNN, and features for a head."""
    true_labels: torch.Tensor
    look: str
    fresh: Images
    """Other images in its look, correctly labelled."""
    small_pixels: torch.Tensor | None = None
    trains: bool = True

    @property
    def pixels(self):
        """The images that its features are of."""
        return replace(self.data, x=enlarged(self.small_pixels))


def cnn_sites(federation):
    test, random = open_data_set(federation.data).test, federation.random("fresh images")
    true_labels, sites = federation.true_labels(), []
    for k, (holding, data) in enumerate(zip(federation.holdings(), federation.deal(), strict=True)):
        look, fresh = "plain", test
        if holding.pixel_noise or holding.resolution:
            chosen = test.select(torch.from_numpy(random.permutation(len(test))[:_SPOILT_TESTS]))
            look, fresh = f"spoilt-{k}", spoil(chosen, replace(holding, wrong_labels=0), random)
        sites.append(Site(data, true_labels[k], look, fresh, trains=holding.trains))
    return sites


def backbone_sites(suite, half, draw, random, scale=1):
    """`scale` multiplies the sizes of the suite with a faulty site."""
    looks = [LOOKS[k] for k in random.permutation(len(LOOKS))]
    if suite == "rare-equal":
        return [_rare_site(half, look, 600, 0.05, draw % 2, random) for look in looks]
    if suite == "rare-skewed":
        shapes = [(random.randint(200, 1101), _log_uniform(0.005, 0.2, random)) for _ in looks]
        return [
            _rare_site(half, look, *shape, draw % 2, random)
            for look, shape in zip(looks, shapes, strict=True)
        ]
    dealer = _Dealer(half, random)
    if suite == "looks":
        return [dealer.site(look, round(_log_uniform(150, 700, random)), 3) for look in looks]
    if suite == "faulty":
        fault, place = FAULTS[draw % len(FAULTS)], random.randint(len(looks))
        looks[place] = BROKEN if fault == "broken camera" else looks[place]
        sites = [dealer.site(look, scale * random.randint(300, 501), 10) for look in looks]
        y = sites[place].data.y
        wrong = {"random labels": 0.9, "60% wrong labels": 0.6}.get(fault, 0)
        y = (y + 1) % CLASSES if fault == "shifted labels" else mislabelled(y, wrong, random)
        sites[place] = _labelled(sites[place], y)
        return sites
    sites = []
    for look in 2 * looks:
        size, evenness = round(_log_uniform(80, 400, random)), _log_uniform(0.3, 10, random)
        site = dealer.site(look, size, evenness)
        wrong = random.uniform(0.1, 0.4) if random.rand() < 0.3 else 0
        sites.append(_labelled(site, mislabelled(site.data.y, wrong, random)))
    return sites


def fresh_images(half, look, is_rare):
    test = pool(half, look, "test").features
    if not is_rare:
        return test
    test = Images.join([test, pool(half, look, "frogs").features])
    return Images(test.x, (test.y == FROG).long())


class _Dealer:
    """Deals all ten classes. A site goes short once its look has run out of a class."""

    def __init__(self, half, random):
        self._half, self._random, self._decks = half, random, {}

    def site(self, look, size, evenness):
        source, random = pool(self._half, look, "train"), self._random
        if look not in self._decks:
            by_class = (np.flatnonzero(source.pixels.y == label) for label in range(CLASSES))
            self._decks[look] = [list(random.permutation(rows)) for rows in by_class]
        decks = self._decks[look]
        labels = random.choice(CLASSES, size, p=random.dirichlet([evenness] * CLASSES))
        rows = torch.tensor([decks[label].pop() for label in labels if decks[label]])
        data, fresh = source.features.select(rows), fresh_images(self._half, look, is_rare=False)
        return Site(data, data.y, look, fresh, source.pixels.x[rows])


def _rare_site(half, look, size, part, has_patients, random):
    """A patient has from one to three views of one picture."""
    source = pool(half, look, "patients" if has_patients else "train")
    views = VIEWS if has_patients else 1
    pictures, rare, rows = len(source.pixels) // views, max(round(part * size), 1), []
    is_rare = source.pixels.y[:pictures].numpy() == FROG
    for wanted, count in ((is_rare, rare), (~is_rare, size - rare)):
        patients = random.permutation(np.flatnonzero(wanted))
        held = [p + pictures * view for p in patients for view in range(random.randint(views) + 1)]
        rows += held[:count]
    rows = torch.from_numpy(random.permutation(rows))
    y = (source.pixels.y[rows] == FROG).long()
    data = Images(source.features.x[rows], y, rows % pictures if has_patients else None)
    return Site(data, y, look, fresh_images(half, look, is_rare=True), source.pixels.x[rows])


def _labelled(site, y):
    return replace(site, data=replace(site.data, y=y))


def _log_uniform(low, high, random):
    return math.exp(random.uniform(math.log(low), math.log(high)))
