"""From per-token scores to metrics, with intervals that count documents, not tokens.

Tokens of one document are correlated, so treating them as independent would halve the intervals.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from pytest_quantcheck.common.metrics import Metric, metric

# From a value per token to how far below and above their mean the true mean may lie.
Margins = Callable[[np.ndarray], tuple[float, float]]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None = None


def _exp(value: float) -> float:
    return math.exp(min(value, 700))


def delta_p(scores: np.ndarray) -> np.ndarray:
    change: np.ndarray = np.exp(-scores["loss"]) - np.exp(-scores["baseline_loss"])
    return change


@dataclass(frozen=True)
class Mean:
    """A metric that rises with the mean of a value per token."""

    per_token: Callable[[np.ndarray], np.ndarray]
    finish: Callable[[float], float] = float
    lowest: float = 0.0
    highest: float = math.inf


MEANS = {
    "kld_mean": Mean(lambda s: s["kld"]),
    "top1": Mean(lambda s: s["top"] == s["baseline_top"], highest=1),
    "top5": Mean(lambda s: s["top5_match"], highest=1),
    "delta_p_rms": Mean(lambda s: delta_p(s) ** 2, math.sqrt, highest=1),
    "perplexity": Mean(lambda s: s["loss"], _exp),
    "perplexity_ratio": Mean(lambda s: s["loss"] - s["baseline_loss"], _exp, lowest=-math.inf),
    "loss": Mean(lambda s: s["loss"]),
    "token_accuracy": Mean(lambda s: s["top"] == s["target"], highest=1),
}
_SCORE_PARTS = ("kld_median", "kld_p99", "kld_p95", "kld_p90")


def kld_score(median: float, p99: float, p95: float, p90: float) -> float:
    """The composite that llama-gguf-optimize introduced."""
    return float(median ** (1 / 3) * (p99 + 4 * p95 + 5 * p90) ** (2 / 3))


def residuals(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    """How far each unit pulls the mean of all tokens from where the others would have it."""
    values = values.astype(np.float64)
    return np.bincount(units, values - values.mean()) / len(values)


def t_margin(pulls: np.ndarray, one_sided_error: float) -> float:
    count = len(pulls)
    standard_error = math.sqrt(np.square(pulls).sum() * count / (count - 1))
    return float(stdtrit(count - 1, 1 - one_sided_error)) * standard_error


def margins_by_unit(units: np.ndarray, confidence: float = 0.95) -> Margins | None:
    """Student's interval over units, given each token's unit. One unit gives no interval."""
    distinct, numbered = np.unique(units, return_inverse=True)

    def margins(values: np.ndarray) -> tuple[float, float]:
        margin = t_margin(residuals(values, numbered), (1 - confidence) / 2)
        return margin, margin

    return margins if len(distinct) > 1 else None


class Estimator:
    def __init__(self, scores: np.ndarray, margins: Margins | None = None) -> None:
        self._scores, self._margins = scores, margins

    @cached_property
    def _kld(self) -> np.ndarray:
        return np.ascontiguousarray(self._scores["kld"])

    @cached_property
    def _sorted_kld(self) -> np.ndarray:
        return np.sort(self._kld)

    def quantile(self, share: float) -> float:
        """As numpy interpolates it, but right beside an infinite KLD too."""
        place = min(max(share, 0), 1) * (len(self._kld) - 1)
        below, above = map(float, self._sorted_kld[[math.floor(place), math.ceil(place)]])
        return below if below == above else below + (above - below) * (place % 1)

    def __call__(self, wanted: Metric) -> Estimate:
        if wanted.percentile is not None:
            return self._percentile(wanted.percentile / 100)
        if wanted.name == "kld_max":
            return Estimate(self.quantile(1))
        if wanted.name == "kld_score":
            parts = [self(metric(name)) for name in _SCORE_PARTS]
            value = kld_score(*(part.value for part in parts))
            if not self._margins:
                return Estimate(value)
            lows, highs = zip(*(part.interval for part in parts if part.interval), strict=True)
            return Estimate(value, (kld_score(*lows), kld_score(*highs)))
        return self._mean(MEANS[wanted.name])

    def _mean(self, mean: Mean) -> Estimate:
        values = mean.per_token(self._scores)
        centre = float(values.mean(dtype=np.float64))
        if not self._margins or not math.isfinite(centre):
            return Estimate(mean.finish(centre))
        below, above = self._margins(values)
        low, high = max(centre - below, mean.lowest), min(centre + above, mean.highest)
        return Estimate(mean.finish(centre), (mean.finish(low), mean.finish(high)))

    def _percentile(self, share: float) -> Estimate:
        """Woodruff's interval: that of the share of tokens above the value, mapped back to KLD."""
        value = self.quantile(share)
        if not self._margins:
            return Estimate(value)
        fewer, more = self._margins(self._kld > value)
        return Estimate(value, (self.quantile(share - fewer), self.quantile(share + more)))
