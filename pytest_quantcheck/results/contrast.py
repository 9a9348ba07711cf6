"""Two quants on the same tokens: what `quantcheck compare` and `assert_no_worse` give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from tabulate import tabulate

from pytest_quantcheck.common.errors import CorpusError
from pytest_quantcheck.common.metrics import Metric, Unit, metric
from pytest_quantcheck.common.text import counted, printable
from pytest_quantcheck.measurements.paired import PLAIN_MEANS, can_pair, paired_differences
from pytest_quantcheck.results.comparison import Comparison

Answer = Literal["better", "worse", "cannot tell"]

_SHOWN = ("kld_mean", "kld_median", "kld_p90", "kld_p95", "kld_p99", "top1", "kld_score")


@dataclass(frozen=True)
class Difference:
    metric: Metric
    value: float
    other: float
    difference: float  # The value less the other.
    interval: tuple[float, float]

    def is_worse(self, allowance: float = 0.0) -> bool:
        """Whether all of the interval is on the bad side, by more than the allowance."""
        low, high = self.interval
        return high < -allowance if self.metric.higher_is_better else low > allowance

    @property
    def answer(self) -> Answer:
        low, high = self.interval
        return "worse" if self.is_worse() else "better" if low > 0 or high < 0 else "cannot tell"

    def signed(self, value: float) -> str:
        if self.metric.unit is Unit.SHARE:
            return f"{value:+.1%}"
        return ("+" if value > 0 else "") + self.metric.format(value)

    @property
    def span(self) -> str:
        return " to ".join(map(self.signed, self.interval))


class Contrast:
    """`differences` go by metric name. The `answer` is that of the mean KLD."""

    def __init__(self, own: Comparison, other: Comparison, metrics: Sequence[str] = ()) -> None:
        self.own, self.other = own, other
        wanted = [metric(name) for name in dict.fromkeys([*_SHOWN, *metrics])]
        for unfit in (entry for entry in wanted if not can_pair(entry)):
            raise ValueError(
                f"{unfit.name} has no paired interval. "
                f"Choose from {', '.join(PLAIN_MEANS)}, kld_score and the KLD percentiles."
            )
        if [c.key for c in own.chunks] != [c.key for c in other.chunks]:
            raise ValueError(f"{own.subject} and {other.subject} are not on the same tokens.")
        if own.quant.baseline.key != other.quant.baseline.key:
            raise ValueError(f"{own.subject} and {other.subject} have different baselines.")
        if len(own.chunks) < 2:
            raise CorpusError(
                f"One chunk of {own.corpus} gives no interval, so it cannot tell two quants apart."
            )
        units = own.documents
        if units[0] == units[-1]:  # A single long document is as good as running text.
            units = np.repeat(np.arange(len(own.chunks)), np.diff(own.offsets))
        estimates = paired_differences(own.scores, other.scores, units, wanted)
        self.differences = {
            name: Difference(
                metric(name),
                own.estimate(name).value,
                other.estimate(name).value,
                e.value,
                e.interval,
            )
            for name, e in estimates.items()
            if e.interval
        }

    def __repr__(self) -> str:
        return f"<Contrast of {self.own.subject} with {self.other.quant.name}: {self.answer}>"

    @property
    def answer(self) -> Answer:
        return self.differences["kld_mean"].answer

    def table(self) -> str:
        names = (printable(side.quant.name) for side in (self.own, self.other))
        corner = printable(f"{self.own.corpus}, {counted(self.own.tokens, 'token')}")
        rows = [
            (
                d.metric.title,
                *map(d.metric.format, (d.value, d.other)),
                *(d.signed(d.difference), d.span, d.answer),
            )
            for d in self.differences.values()
        ]
        headers = (corner, *names, "difference", "95% interval", "answer")
        alignment = ("left", *["right"] * 4, "left")
        return str(tabulate(rows, headers, colalign=alignment, disable_numparse=True))
