"""The one table of metrics: name, unit, format, direction, and which measurement gives each."""

import math
import re
from dataclasses import dataclass
from enum import Enum
from functools import cache

from pytest_quantcheck.common.text import size, suggestion
from pytest_quantcheck.common.validation import parse_bytes, parse_seconds


class Unit(Enum):
    NATS = "nats"
    SHARE = "share"
    NUMBER = "number"
    RATIO = "ratio"
    BYTES = "bytes"
    SECONDS = "seconds"
    RATE = "tokens/s"
    TOKENS = "tokens"
    COSINE = "cosine"


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    kind: str  # The measurement that gives it.
    unit: Unit
    higher_is_better: bool = False

    @property
    def percentile(self) -> float | None:
        if self.name == "kld_median":
            return 50.0
        match = _PERCENTILE.fullmatch(self.name)
        return float(match[1].replace("_", ".")) if match else None

    def allows(self, value: float, limit: float) -> bool:
        """NaN is within no limit."""
        return value >= limit if self.higher_is_better else value <= limit

    def format(self, value: float, extra_digits: int = 0) -> str:
        if not math.isfinite(value):
            return str(value)
        match self.unit:
            case Unit.SHARE:
                return f"{value:.{1 + extra_digits}%}"
            case Unit.BYTES:
                return f"{value:,.0f} bytes" if extra_digits else size(value)
            case Unit.SECONDS if value < 1:
                return f"{_significant(value * 1000, 3 + extra_digits)} ms"
            case Unit.SECONDS:
                return f"{_significant(value, 3 + extra_digits)} s"
            case Unit.RATE:
                return f"{_significant(value, 3 + extra_digits)} tokens/s"
            case Unit.RATIO:
                return f"{value:.{3 + extra_digits}f}x"
            case Unit.NATS:
                return _significant(value, 3 + extra_digits)
            case Unit.TOKENS:
                return f"{value:,.{1 + extra_digits}f}".removesuffix(".0")
            case Unit.COSINE:
                return f"{value:.{5 + extra_digits}f}"
            case Unit.NUMBER:
                return _significant(value, 4 + extra_digits)

    def format_apart(self, a: float, b: float) -> tuple[str, str]:
        """Both values, with as many digits as it takes to tell them apart."""
        pairs = [(self.format(a, digits), self.format(b, digits)) for digits in range(8)]
        return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])

    def parse_limit(self, written: object) -> float:
        """A limit as users write it: a number, "300 MiB", "800 ms" or "85%"."""
        value = self._read_unit(written) if isinstance(written, str) else written
        if isinstance(value, bool) or not hasattr(value, "__float__"):
            raise ValueError(f"{self.name} takes a number, not {written!r}")
        limit = float(value)
        if not 0 <= limit < math.inf:
            raise ValueError(f"{self.name} takes a finite limit of 0 or more, not {written!r}")
        if self.unit in (Unit.SHARE, Unit.COSINE) and limit > 1:
            raise ValueError(f"{self.name} is a {self.unit.value} from 0 to 1, not {written!r}")
        return limit

    def _read_unit(self, written: str) -> object:
        if self.unit is Unit.BYTES:
            return parse_bytes(written)
        if self.unit is Unit.SHARE and re.fullmatch(r"\d+(\.\d+)? ?%", written):
            return float(written[:-1]) / 100
        return parse_seconds(written) if self.unit is Unit.SECONDS else written


def _significant(value: float, digits: int) -> str:
    if abs(value) < 1e-5:
        return f"{value:.{digits - 1}g}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


_PERCENTILE = re.compile(r"kld_p([1-9]?\d(?:_\d+)?)")

METRICS = {
    metric.name: metric
    for metric in (
        Metric("kld_mean", "mean KLD", "comparison", Unit.NATS),
        Metric("kld_median", "median KLD", "comparison", Unit.NATS),
        Metric("kld_p90", "p90 KLD", "comparison", Unit.NATS),
        Metric("kld_p95", "p95 KLD", "comparison", Unit.NATS),
        Metric("kld_p99", "p99 KLD", "comparison", Unit.NATS),
        Metric("kld_p99_9", "p99.9 KLD", "comparison", Unit.NATS),
        Metric("kld_max", "max KLD", "comparison", Unit.NATS),
        Metric("kld_score", "KLD score", "comparison", Unit.NUMBER),
        Metric("top1", "same top token", "comparison", Unit.SHARE, True),
        Metric("top5", "top token in top 5", "comparison", Unit.SHARE, True),
        Metric("delta_p_rms", "RMS probability change", "comparison", Unit.SHARE),
        Metric("perplexity", "perplexity", "comparison", Unit.NUMBER),
        Metric("perplexity_ratio", "perplexity ratio", "comparison", Unit.RATIO),
        Metric("loss", "loss", "comparison", Unit.NATS),
        Metric("token_accuracy", "token accuracy", "comparison", Unit.SHARE, True),
        Metric("file_size", "size", "size", Unit.BYTES),
        Metric("bits_per_weight", "bits per weight", "size", Unit.NUMBER),
        Metric("peak_memory", "peak memory", "memory", Unit.BYTES),
        Metric("gpu_memory", "GPU memory", "memory", Unit.BYTES),
        Metric("prefill_rate", "prefill rate", "prefill", Unit.RATE, True),
        Metric("prefill_speedup", "prefill speed-up", "prefill", Unit.RATIO, True),
        Metric("time_to_first_token", "time to first token", "prefill", Unit.SECONDS),
        Metric("decode_rate", "decode rate", "decode", Unit.RATE, True),
        Metric("decode_speedup", "decode speed-up", "decode", Unit.RATIO, True),
        Metric("token_latency_p50", "median token latency", "decode", Unit.SECONDS),
        Metric("token_latency_p95", "p95 token latency", "decode", Unit.SECONDS),
        Metric("token_latency_p99", "p99 token latency", "decode", Unit.SECONDS),
        Metric("recall", "lowest recall", "recall", Unit.SHARE, True),
        Metric("recall_mean", "mean recall", "recall", Unit.SHARE, True),
        Metric("recall_drop", "largest drop in recall", "recall", Unit.SHARE),
        Metric("first_divergent_token", "first divergent token", "generation", Unit.TOKENS, True),
        Metric("ends_turn", "share of turns ended", "generation", Unit.SHARE, True),
        Metric("cosine_mean", "mean cosine", "embeddings", Unit.COSINE, True),
        Metric("cosine_min", "lowest cosine", "embeddings", Unit.COSINE, True),
        Metric("neighbor_overlap", "neighbor overlap", "embeddings", Unit.SHARE, True),
    )
}


@cache
def metric(name: str) -> Metric:
    """Look a metric up by name. Any KLD percentile is one: `kld_p99_99` is the 99.99th."""
    if name in METRICS:
        return METRICS[name]
    if match := _PERCENTILE.fullmatch(name):
        return Metric(name, f"p{match[1].replace('_', '.')} KLD", "comparison", Unit.NATS)
    raise ValueError(f"unknown metric {name!r}. {suggestion(name, METRICS)}")


def names_of(*kinds: str) -> list[str]:
    return [name for name, entry in METRICS.items() if entry.kind in kinds]
