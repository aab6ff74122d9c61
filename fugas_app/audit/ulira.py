"""U-LiRA (Hayes et al., 2024): tell, person by person, whether a shadow training held their data.

Shadows come in pairs, and each person is in exactly one of a pair. A pair is judged by what the
other pairs show, so a model that never saw the data scores 0.5 by symmetry.
"""

from collections.abc import Sequence

import numpy as np

from fugas_app.audit.attacks import FEWEST_SAMPLES, RESAMPLES, Attack
from fugas_app.settings.keys import FEWEST_SHADOWS
from fugas_app.store.shadows import Margins
from strategies.core.updates import Vector

_LARGEST_MARGIN, _MOST_DEVIATIONS = 1e6, 6


def log_ratios(inside: Vector, outside: Vector) -> tuple[Vector, Vector]:
    """Turn margins, as pairs × samples, into the log-likelihood ratios that a sample was held.

    Each sample gets two normal distributions with one variance. With few shadows the gap between
    their means is noisy, so it is shrunk toward the mean gap of all samples (Efron and Morris).
    """
    others, ratios = len(inside) - 1, np.empty((2, *inside.shape))
    for pair in range(len(inside)):
        known = [np.delete(side, pair, axis=0) for side in (inside, outside)]
        high, low = (side.mean(axis=0) for side in known)
        deviation = np.sqrt(sum(side.var(axis=0, ddof=1) for side in known) / 2) + 1e-9
        gaps = ((high - low) / deviation).clip(-10, 10)
        # The variance that the gaps would have by chance, as Student's t.
        chance = 2 / others * (others - 1) / (others - 2)
        gaps = gaps.mean() + max(1 - chance / (gaps.var() or 1), 0) * (gaps - gaps.mean())
        ratios[:, pair] = gaps * ([inside[pair], outside[pair]] - (high + low) / 2) / deviation
    return ratios[0], ratios[1]


def _tamed(margins: Vector) -> Vector:
    """Clip each sample's margins around their median, or one diverged shadow would hide a leak."""
    margins = np.nan_to_num(margins).clip(-_LARGEST_MARGIN, _LARGEST_MARGIN)
    centre = np.median(margins, axis=0)
    reach = _MOST_DEVIATIONS * np.median(np.abs(margins - centre), axis=0)
    return margins.clip(centre - reach, centre + reach)


def _curve(places: Vector, weights: Vector) -> tuple[Vector, Vector]:
    """The ROC curve. `places` ranks the scores of the held, and of the others, from the highest."""
    size = places.max() + 1
    tpr, fpr = (np.r_[0, np.bincount(p.ravel(), weights.ravel(), size).cumsum()] for p in places)
    return fpr / fpr[-1], tpr / tpr[-1]


def _figures(fpr: Vector, tpr: Vector) -> tuple[float, float]:
    return float(np.diff(fpr) @ (tpr[1:] + tpr[:-1]) / 2), float(np.interp(0.01, fpr, tpr))


def ulira(shadows: Sequence[Margins]) -> Attack | None:
    """Run the attack on one model's margins in each shadow. None if there are too few."""
    if (
        len(shadows) < FEWEST_SHADOWS
        or len({*shadows[0].people}) * len(shadows) < 2 * FEWEST_SAMPLES
    ):
        return None
    margins = _tamed(np.array([shadow.values for shadow in shadows]))
    held = np.array([shadow.held for shadow in shadows[::2]])
    first, second = margins[::2], margins[1::2]
    ratios = log_ratios(np.where(held, first, second), np.where(held, second, first))
    people = np.unique(shadows[0].people, return_inverse=True)[1]
    scores = np.array([[np.bincount(people, row) for row in side] for side in ratios])
    places = np.unique(-scores, return_inverse=True)[1].reshape(scores.shape)
    curve = _curve(places, np.ones(scores.shape[1:]))
    # Both the shadows and the people are a sample, so the bootstrap draws both anew.
    rng = np.random.default_rng(0)
    counts = (rng.multinomial(n, np.full(n, 1 / n), RESAMPLES) for n in scores.shape[1:])
    drawn = [_figures(*_curve(places, np.outer(*each))) for each in zip(*counts, strict=True)]
    (low, tpr_low), (high, tpr_high) = np.quantile(drawn, [0.025, 0.975], axis=0).tolist()
    auc, tpr = _figures(*curve)
    more = {"tpr_low": tpr_low, "tpr_high": tpr_high}
    return Attack(auc, low, high, tpr, curve, more)
