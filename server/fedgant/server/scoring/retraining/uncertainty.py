"""How far the Shapley values may be off, and the shares and intervals that allow for it."""

from dataclasses import dataclass

import numpy as np
from numpy.random import RandomState

from fedgant.common.evaluation.intervals import Flags, Floats
from fedgant.common.seeds import derive_seed
from fedgant.server.scoring.retraining.audit import Audit
from fedgant.server.scoring.retraining.game import SMALLEST_GAIN, Game
from fedgant.server.scoring.retraining.noisy_game import NoisyGame
from fedgant.server.scoring.retraining.pooling import ratio

_BIAS = 0.05
"""Of a Shapley value and of their mean: a fold has fewer images than a run, and other luck."""
_NO_GAIN, _CLEAR_GAIN = 1.5, 2.5
"""In standard errors."""
_USUAL_SPREAD, _PRIOR = 0.5, 8
"""Members are expected to differ by this part of their mean, as if so many more had been seen."""
_UNCLEAR = 2.0
"""Members are not told apart if their variance is under this many times that of the noise."""
_ABSENCE = 2.0
"""So many standard errors of what a member's absence left unmeasured are taken off its value."""
_USUAL_ROWS = 0.75
"""A member is in at least this part of the most models that any is in, unless it was absent."""
_DRAWS = 1000
_TAILS = (0.015, 0.985)
"""Beyond those of a 95% interval, since the variances are themselves estimates."""


@dataclass(frozen=True)
class Split:
    """The members' shares, and the ends of their intervals."""

    shares: Floats
    low: Floats
    high: Floats
    evidence: float
    """From 0 to 1: how surely anyone adds anything."""
    is_unclear: bool
    """Whether noise could explain the differences, and they were made smaller for it."""


def split(game: Game, audited: Audit, seed: int) -> Split:
    """Moves the shares towards an equal split, as far as noise explains their differences."""
    count, skill = len(game.members), _skill(game, audited.weighting)
    gains = game.gains(game.values(audited.weighting[None])[0])
    noise, unmeasured = _variances(game, audited.weighting, gains)
    shapley, variances = skill * audited.shapley, noise + unmeasured
    usual = float(np.sort(variances[:-1])[(count - 1) // 2])
    shrunk, is_unclear = _shrunk(shapley, usual, is_noisy=isinstance(game, NoisyGame))
    pooled = skill * game.regression.weights @ gains
    evidence = min(_evidence(shapley, variances), _evidence(pooled, variances))
    shares = evidence * _shares(shrunk) + (1 - evidence) / count

    # A member must not be paid for the doubt that its own absence or disagreement leaves.
    was_absent, rows = _absent(game), game.inside.sum(1)
    unknown = unmeasured[:-1] + 1e-12
    missed = _ABSENCE * (unknown - unknown.min()) / np.sqrt(unknown) * was_absent
    cautious = np.minimum(shares, _shares(skill * (audited.shapley - missed)))
    shares = _shares(np.where(was_absent | audited.disagrees, cautious, shares) * (rows > 0))

    # Holding an own effect may be right or wrong, so the interval allows for both.
    held = (shapley - pooled) / 2
    bias = _BIAS**2 * (np.square(shapley) + shapley.mean() ** 2) * (1 + 3 / len(game.folds) ** 2)
    low, high = _ends(shapley - held, variances + np.append(np.square(held) + bias, 0), seed)
    believed = _shares(skill * audited.as_reported)
    low, high = np.min([low, shares, believed], 0), np.max([high, shares, believed], 0)
    return Split(shares, low, high, evidence, is_unclear)


def _absent(game: Game) -> Flags:
    """The members that left out a report, or the training of their coalitions."""
    rows = game.inside.sum(1)
    is_incomplete = np.count_nonzero(game.sizes == len(rows)) < len(game.folds)
    is_absent: Flags = game.is_absent | (is_incomplete & (rows < _USUAL_ROWS * rows.max()))
    return is_absent


def _shrunk(shapley: Floats, noise: float, is_noisy: bool) -> tuple[Floats, bool]:
    """The values moved towards their mean, and whether noise could explain their differences."""
    distances = shapley - shapley.mean()
    spread = np.mean(np.square(distances))
    # In a private run, a wide spread or a member that stands out is too often the noise's doing.
    expected = max(0 if is_noisy else spread, (_USUAL_SPREAD * shapley.mean()) ** 2)
    true_spread = np.average([max(spread - noise, 0), expected], weights=[len(shapley) - 1, _PRIOR])
    # A member that stands far out is moved less.
    own = 0 if is_noisy else np.square(distances)
    moved = distances * noise / (noise + np.maximum(true_spread, own))
    # Moves of under a tenth of the differences are not worth a note.
    is_slight = true_spread > 9 * noise
    return shapley - moved + moved.mean(), bool(spread < _UNCLEAR * noise and not is_slight)


def _evidence(shapley: Floats, variances: Floats) -> float:
    """From 0 to 1: how surely all together, or the best member, add anything."""
    count = len(shapley)
    best = (shapley / np.sqrt(variances[:-1] + variances[-1] / count**2)).max()
    # The best of many stands out a little by luck alone.
    return _sureness(max(best - np.sqrt(np.log(count)), shapley.sum() / np.sqrt(variances[-1])))


def _sureness(errors: float) -> float:
    return float(np.interp(errors, [_NO_GAIN, _CLEAR_GAIN], [0, 1]))


def _skill(game: Game, weighting: Floats) -> float:
    """From 0 to 1. F1 can rise by always giving one answer, so the models must beat guessing."""
    if game.metric != "f1":
        return 1.0
    balanced = Game(game.members, game.tested, "balanced-accuracy")
    if not balanced.is_measured:
        return 0.0
    values, trained = balanced.values(weighting[None])[0], balanced.sizes > 0
    classes = [2 if f.is_multi_label else np.count_nonzero(f.own.sum(0)) for f in balanced.folds]
    leads = values - 1 / np.array(classes)[balanced.fold_of]
    noise = np.square(balanced.influences(weighting)[:, trained].mean(1)).sum()
    return _sureness(leads[trained].mean() / np.sqrt(noise + SMALLEST_GAIN**2))


def _variances(game: Game, weighting: Floats, gains: Floats) -> tuple[Floats, Floats]:
    """Those from testing and training, and those from the coalitions that were not measured.

    Each has an entry for each Shapley value's distance from their mean, and a last for their sum.
    """
    regression, count = game.regression, len(game.members)
    contrasts = np.vstack([np.eye(count) - 1 / count, np.ones(count)])
    weights, (residuals, levels) = contrasts @ regression.weights, regression.residuals(gains)
    of_images = np.square(game.gains(game.influences(weighting)) @ weights.T).sum(0)

    fold_of, folds = game.fold_of[game.sizes > 0], len(game.folds)
    of_models = np.square(weights) @ regression.scatter(residuals)
    by_fold = np.array([weights @ (residuals * (fold_of == fold)) for fold in range(folds)])
    by_fold[:, -1] += [levels[fold_of == fold].sum() / len(levels) for fold in range(folds)]
    of_folds = folds * by_fold.var(0, ddof=1) if folds > 1 else np.zeros(count + 1)
    # A few folds say little about one member, so all members' spreads count for each.
    of_folds[:-1] = (of_folds[:-1] + 2 * of_folds[:-1].mean()) / 3
    floor = np.square(np.append(np.full(count, SMALLEST_GAIN / count), SMALLEST_GAIN))
    # Each of the three sees much of what the others do, so they are not added.
    noise = np.max([of_images, of_folds, of_models], 0) + floor

    alone = gains[game.sizes[game.sizes > 0] == 1]
    # Members that are alike alone may still differ in company, by a fifth of a usual gain.
    spread = (alone.var() if len(alone) else 0) + np.mean(np.square(gains)) / 25
    return noise, spread * np.diag(contrasts @ regression.unmeasured @ contrasts.T).clip(0)


def _shares(shapley: Floats) -> Floats:
    """In proportion to the values above 0, and equal if there is none."""
    earned = np.where(shapley > 1e-9, shapley, 0)
    total = earned.sum(-1, keepdims=True)
    return np.where(total > 0, ratio(earned, total), 1 / shapley.shape[-1])


def _ends(shapley: Floats, variances: Floats, seed: int) -> Floats:
    """The tails of the shares of Shapley values that are drawn around these."""
    count = len(shapley)
    draws = RandomState(derive_seed(seed, "intervals")).standard_normal((_DRAWS, count + 1))
    draws = np.vstack([draws, -draws]) * np.sqrt(variances)
    apart = draws[:, :-1] * np.sqrt(count / max(count - 1, 1))
    drawn = shapley + apart - apart.mean(1, keepdims=True) + draws[:, -1:] / count
    return np.quantile(_shares(drawn), _TAILS, axis=0)
