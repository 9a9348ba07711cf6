"""Deciding limits from a random sample of chunks. docs/early-stopping.md gives the evidence."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from pytest_quantcheck.common.metrics import Metric, metric
from pytest_quantcheck.measurements.statistics import (
    MEANS,
    Estimator,
    Margins,
    residuals,
    t_margin,
)

FIRST_LOOK = 16
FEWEST_TO_PASS = 48  # Damage to a tenth of the chunks escapes so many with a chance of 0.6%.
_UNSEEN_CHUNKS = 3
_FEWEST_IN_TAIL = 30  # Tokens beyond a percentile, for its interval to mean anything.


def chunk_order(count: int) -> np.ndarray:
    """One order for every quant and run, so that they all need the same part of the reference."""
    return np.random.RandomState(0).permutation(count)  # This stream never changes.


def looks(count: int) -> list[int]:
    """The sample sizes, short of all `count` chunks, at which limits are tried."""
    sizes = [FIRST_LOOK, FEWEST_TO_PASS]
    while sizes[-1] < count:
        sizes.append(sizes[-1] * 3 // 2)
    return [size for size in sizes if size < count]


def decide(
    sample: Sequence[np.ndarray],
    chunks: int,
    tokens: int,
    limits: Mapping[str, float],
    confidence: float,
) -> list[str]:
    """The limits that a sample settles, of a corpus of so many chunks and tokens.

    That is those which it fails, or all if it passes all, or else none.
    """
    scores = np.concatenate(sample)
    units = np.repeat(np.arange(len(sample)), list(map(len, sample)))
    error = (1 - confidence) / len(looks(chunks))
    estimator = Estimator(scores, _margins(units, len(sample) / chunks, error))
    # A pass takes every limit, so it is wrong only if it errs on a limit that is truly exceeded.
    # A failure takes any one, so failures share the error.
    doubter = Estimator(scores, _margins(units, len(sample) / chunks, error / len(limits)))
    failed, passed = [], len(sample) >= FEWEST_TO_PASS
    for name, limit in limits.items():
        wanted = metric(name)
        best = _ends(doubter, wanted, len(scores))[0]
        if not wanted.allows(best, limit) or _certainly_fails(scores, tokens, wanted, limit):
            failed.append(name)
        passed = passed and wanted.allows(_ends(estimator, wanted, len(scores))[1], limit)
    return failed or (list(limits) if passed else [])


def _margins(units: np.ndarray, sampled_share: float, error: float) -> Margins:
    def margins(values: np.ndarray) -> tuple[float, float]:
        pulls = residuals(values, units)
        margin = t_margin(pulls, error) * math.sqrt(1 - sampled_share)
        # Student's bounds are too narrow on the side of a long tail, which a sample mostly
        # misses. So allow for a few more chunks like the most extreme one seen.
        unseen = _UNSEEN_CHUNKS * (1 - sampled_share)
        return margin - unseen * pulls.min(), margin + unseen * pulls.max()

    return margins


def _ends(estimator: Estimator, wanted: Metric, tokens: int) -> tuple[float, float]:
    """The best and the worst that the whole corpus may read."""
    interval = estimator(wanted).interval
    beyond = tokens * (1 - (wanted.percentile or 0) / 100)
    low, high = interval if interval and beyond >= _FEWEST_IN_TAIL else (0, math.inf)
    return (high, low) if wanted.higher_is_better else (low, high)


def _certainly_fails(scores: np.ndarray, tokens: int, wanted: Metric, limit: float) -> bool:
    """Whether the limit fails even if every token not yet scored is perfect."""
    if wanted.name in MEANS and MEANS[wanted.name].lowest < 0:
        return False
    perfect = np.zeros(tokens - len(scores), scores.dtype)
    perfect["top5_match"] = True
    return not wanted.allows(Estimator(np.concatenate([scores, perfect]))(wanted).value, limit)
