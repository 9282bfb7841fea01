"""How far each site's reports are believed.

A site can recognise the models that it trained in, and could report in its own favour. So a
member's *view* is the game as the other members' sites report it, and its *own effect* is what its
own reports add to its share beyond that view. An honest site has one too, since a model does best
on the look that it trained on. So the effect is not removed, but held close to the usual one.
"""

from dataclasses import dataclass

import numpy as np

from fedgant.common.evaluation.intervals import Flags, Floats
from fedgant.server.scoring.retraining.game import Game
from fedgant.server.scoring.retraining.pooling import ratio

_TRACE = 0.02
"""A member's weight in its own view. So it still decides a class that the others hardly hold."""
_LEFT_OUT = 1e-6
_SMALLEST_SCALE = 0.05

FEWEST_TESTERS = 3
"""Of two members' own effects, neither is the usual one."""
_LEEWAY = 0.01
"""How far an own effect may be from the usual one."""
_USUAL_PART = 1.25
"""Of an equal part of the test. A claim to more images earns no more than the view bears out."""
_UNUSUAL, _ORDINARY = 0.15, 0.35
"""The part of the total gain that a member's solo model reaches on the others' images."""
_HARM = 0.1
"""A member is not merely unusual if its view puts it this far below a share of 0."""
_STEPS = 40

_EASIER = 1.5
"""A site's images may show gains this many times as large as the others' do."""
_DEVIATIONS = 3.0
_DISAGREEMENT = 0.4
"""Of the total gain. A site that holds most of its classes may differ by up to 1 more."""


@dataclass(frozen=True)
class Audit:
    """What is made of the reports. All but `weighting` have an entry for each member."""

    weighting: Floats
    disagrees: Flags
    """Its reports are left out."""
    shapley: Floats
    """With the own effects held."""
    as_reported: Floats
    """The Shapley values if every report were believed."""
    unconfirmed: Floats
    """About what part of all the shares it has by its own word alone."""


def audit(game: Game) -> Audit:
    """Leaves out the sites that plainly disagree, worst first, and holds the others' effects."""
    weighting = game.weighting
    views, disagrees = _Views(game, weighting), np.zeros(len(game.members), bool)
    as_reported = views.shapley
    if not game.knows_who_holds_what:
        return Audit(weighting, disagrees, as_reported, as_reported, np.zeros(len(disagrees)))
    # Those who remain must be the majority, in which GANT's set has a vote.
    for _ in range((game.testers + (game.generated is not None) - 1) // 2):
        if (worst := views.most_disagreeing()) is None:
            break
        disagrees[worst] = True
        weighting = np.where(game.belongs[worst], _LEFT_OUT * weighting, weighting)
        views = _Views(game, weighting)
    shapley, unconfirmed = views.held()
    return Audit(weighting, disagrees, shapley, as_reported, unconfirmed)


def _scale(shapley: Floats) -> Floats:
    """What the shares are parts of. Of a slight gain, every difference would be a large part."""
    return np.asarray(shapley.clip(0).sum(-1, keepdims=True).clip(_SMALLEST_SCALE))


class _Views:
    """The game with all reports, and then without each member's in turn."""

    def __init__(self, game: Game, weighting: Floats) -> None:
        self._game, self._weighting = game, weighting
        images = (game.belongs * weighting) @ game.images
        # A claim to many images must not make a trace count.
        traces = _TRACE / np.maximum(len(images) * images / images.sum(), 1)[:, None]
        views = np.where(game.belongs, traces, 1) * weighting
        self._gains = game.gains(game.values(np.vstack([weighting, views])))
        every = self._gains @ game.regression.weights.T
        self.shapley, self._views = every[0], every[1:]
        self._scales = _scale(self._views)[:, 0]
        self._viewed = self._views.diagonal() / self._scales
        """Each member's share in its own view."""
        self._generated = None
        if game.generated is not None:
            generated = game.shapley(game.generated)
            self._generated = generated / _scale(generated)

        own = (game.belongs * weighting) @ game.own
        parts = ratio(own, own.sum(0))[:, own.any(0)]
        in_view = traces * parts / (1 - (1 - traces) * parts)
        self._parts = ((parts - in_view) * (parts < 1)).mean(1)
        """Each member's part of the test, in the classes that others hold too."""
        self._sole = np.square(in_view).mean(1)
        self._dominance = ratio(np.square(parts).sum(1), parts.sum(1))

        alone = (game.inside & (game.sizes == 1))[:, game.sizes > 0]
        reach = ratio((self._gains[1:] * alone).sum(1), alone.sum(1)) / self._scales
        unlike = np.interp(reach, [_UNUSUAL, _ORDINARY], [1, 0]) * alone.any(1)
        self._unusual = unlike * np.interp(self._viewed, [-_HARM, 0], [0, 1])
        """From 0 to 1: how surely the others' own tests show that its images are unlike theirs."""

    def most_disagreeing(self) -> int | None:
        """The member whose own tests are furthest from both references, if that is too far.

        They are compared in each Shapley value and in the mean gain, which the start's value moves.
        """
        game, parts, scales = self._game, self._parts[:, None], self._scales[:, None]
        low, high = _EASIER * self._views.clip(None, 0), _EASIER * self._views.clip(0)
        if self._generated is not None:
            generated = self._generated * scales
            low, high = np.minimum(low, generated), np.maximum(high, generated)
        high += np.diag(self._unusual * np.maximum(_EASIER * self._scales, 1))
        own = self._views + ratio(self.shapley - self._views, parts)
        means = self._gains.mean(1, keepdims=True)
        own_mean = means[1:] + ratio(means[0] - means[1:], parts)
        outside = np.hstack([np.maximum(low - own, own - high), means[1:].clip(None, 0) - own_mean])

        moved = game.gains(game.influences(self._weighting))
        moved = np.hstack([moved @ game.regression.weights.T, moved.mean(1, keepdims=True)])
        chance = _DEVIATIONS * np.sqrt(game.variances_alone(np.square(moved).sum(0), parts))
        gaps = (outside - chance).clip(0).sum(1) * (self._parts > 0.05 / len(parts))
        # False reports distort every other view too, so only the largest gap may count.
        worst = int((gaps * (1 - self._parts) / (_DISAGREEMENT + self._dominance)).argmax())
        scale = max(self._scales[worst], 2 * _SMALLEST_SCALE)
        return worst if gaps[worst] > (_DISAGREEMENT + self._dominance[worst]) * scale else None

    def held(self) -> tuple[Floats, Floats]:
        """The Shapley values with each own effect held, and the part that is not confirmed.

        An excess goes back to the other members. It was in their views too, so the steps repeat.
        """
        if self._game.testers < FEWEST_TESTERS:
            return self.shapley, self._sole
        count, scale = len(self.shapley), _scale(self.shapley)
        shares, parts, viewed = self.shapley / scale, self._parts, self._viewed
        others = (self._views.clip(0) + 1e-6) * (1 - np.eye(count))
        others = ratio(others, others.sum(1, keepdims=True))
        basis = np.minimum(parts, np.maximum(_USUAL_PART / count, viewed))
        room, ordinary = self._unusual * parts, 1 - self._unusual
        if self._generated is not None:
            room = self._unusual * (self._generated - viewed).clip(0)
        # The cap keeps the steps from diverging where one site has most of the test.
        excess, leak = np.zeros(count), np.minimum(parts / (1 - parts), 0.5)
        # If one member brings all the gain, its effect is no reason to pay those who bring none.
        most_granted = np.maximum(shares, viewed).clip(max(np.median(shares), 0))
        for _ in range(_STEPS):
            effect = shares - viewed - leak * (excess @ others)
            usual = basis * ratio((effect - excess) @ ordinary, basis @ ordinary).clip(0, 1)
            least = np.minimum(usual, most_granted) - _LEEWAY
            allowed = effect.clip(least, np.maximum(usual, room) + _LEEWAY)
            excess = (excess + (effect - allowed) * (parts > 0)) / 2
        unconfirmed = (allowed - usual - _LEEWAY).clip(0) + self._sole
        return (shares - excess + excess @ others) * scale, unconfirmed
