"""What the HTML page draws from the record."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_quantcheck.common.metrics import Metric, metric
from pytest_quantcheck.common.record import MeasurementRecord, QuantRecord, Report
from pytest_quantcheck.reports.details import Bin, Details, Passage, details_of
from pytest_quantcheck.reports.plot import (
    Axis,
    Chart,
    Point,
    Series,
    finite,
    linear_axis,
    log_axis,
    place_labels,
)
from pytest_quantcheck.reports.ranking import comparable, dominated, is_broken
from pytest_quantcheck.reports.table import by_size, corpora_of, describe, on_corpora

_KLD, _COSINE = metric("kld_mean"), metric("cosine_mean")
_PERCENTILE_TICKS = [(10, "10%"), (50, "50%"), (90, "90%"), (99, "99%"), (100, "all")]
_SHARE_TICKS = [(step / 4, f"{step / 4:.0%}") for step in range(5)]
_SPEEDS = ("prefill_rate", "decode_rate", "time_to_first_token", "token_latency_p95")
_MEMORY_PARTS = {"weights": "weights", "kv_cache": "KV cache", "compute": "compute"}
_MOST_LABELS = 100
SHADE_STEPS = (0.03, 0.1, 0.3, 1, 3)


@dataclass(frozen=True)
class TradeOff:
    chart: Chart
    dominated: Mapping[str, str]
    left_out: Sequence[str]


@dataclass(frozen=True)
class Bar:
    label: str
    text: str
    parts: Sequence[tuple[str, float]]  # Each with its width, as a percentage.


@dataclass(frozen=True)
class Bars:
    title: str
    bars: Sequence[Bar]
    legend: Sequence[str] = ()


@dataclass(frozen=True)
class CorpusSection:
    name: str
    charts: Sequence[Chart]
    passages: Mapping[str, Sequence[Passage]]  # By quant.


class Figures:
    def __init__(self, report: Report) -> None:
        self._report, self._quants = report, by_size(report)
        self.styles = {quant.name: f"s{number}" for number, quant in enumerate(self._quants)}
        present = {name for q in self._quants for m in on_corpora(q) for name in m.metrics}
        self.quality = _COSINE if _COSINE.name in present and _KLD.name not in present else _KLD

    def trade_off(self) -> TradeOff | None:
        quality, beaten = self.quality, dominated(self._report, self.quality)
        quants = comparable(self._report, quality)
        largest = max((quant.metrics["file_size"] for quant in quants), default=0)
        unit, unit_name = (2**30, "GiB") if largest >= 2**31 else (2**20, "MiB")

        def dot(quant: QuantRecord) -> Series:
            bytes_, value = quant.metrics["file_size"], quant.metrics[quality.name]
            style = "broken" if is_broken(quant) else "beaten" if quant.name in beaten else "best"
            tip = f"{metric('file_size').format(bytes_)}, {quality.title} {quality.format(value)}"
            distance = 1 - value if quality.higher_is_better else value
            return Series(quant.name, style, [Point(bytes_ / unit, distance, tip)])

        if not (dots := finite(map(dot, quants))):
            return None
        x = linear_axis(f"File size, {unit_name}", (d.points[0].x for d in dots))
        y = _quality_axis(quality, [d.points[0].y for d in dots])
        front = Series("", "front", [d.points[0] for d in dots if d.style == "best"])
        corner = "upper" if quality.higher_is_better else "lower"
        caption = f"The {corner} left is best: small, and close to the baseline."
        labels = place_labels(x, y, sorted(dots, key=lambda d: d.style != "best")[:_MOST_LABELS])
        chart = Chart("Quality against size", caption, x, y, [front, *dots], labels)
        drawn = {d.name for d in dots}
        return TradeOff(chart, beaten, [q.name for q in self._quants if q.name not in drawn])

    def by_corpus(self) -> list[Bars]:
        """One group of bars for each quant, on a scale of its own."""
        if len(corpora_of(self._quants)) < 2:
            return []
        quality, groups = self.quality, []
        for quant in self._quants:
            values = [
                (str(m.corpus), m.metrics[quality.name])
                for m in on_corpora(quant)
                if quality.name in m.metrics
            ]
            distances = (
                (corpus, quality.format(value), {"": 1 - value if quality is _COSINE else value})
                for corpus, value in values
            )
            groups.append(_bars(quant.name, distances))
        return [group for group in groups if group.bars]

    def corpora(self) -> Iterator[CorpusSection]:
        scored: dict[str, dict[str, Details]] = {}
        for quant, measured in self._measured("comparison"):
            if measured.corpus and measured.configured:
                scored.setdefault(measured.corpus, {})[quant.name] = details_of(measured)
        for corpus, details in scored.items():
            charts = [chart for chart in self._kld_charts(details) if chart.series]
            passages = {name: d.worst_tokens for name, d in details.items() if d.worst_tokens}
            if charts or passages:
                yield CorpusSection(corpus, charts, passages)

    def recall(self) -> Chart | None:
        curves = []
        baseline: dict[float, float] = {}
        for quant, measured in self._measured("recall"):
            curve = details_of(measured).curve
            points = [_recalled(p.words, p.recall) for p in curve]
            curves.append(Series(_name(quant, measured), self.styles[quant.name], points))
            baseline |= {p.words: p.baseline_recall for p in curve if p.baseline_recall is not None}
        own = [_recalled(*point) for point in sorted(baseline.items())]
        series = finite([Series(f"{self._report.baseline.name} (baseline)", "base", own), *curves])
        lengths = sorted({max(p.x, 1) for s in series for p in s.points})
        if not lengths:
            return None
        marks = lengths if 1 < len(lengths) <= 8 else [lengths[0], 2 * lengths[-1]]
        x = Axis(
            "Words in the list", [(n, f"{n:,g}") for n in marks], lambda n: math.log(max(n, 1))
        )
        caption = "How much of a list of random words each model repeats, by the list's length."
        return Chart("Recall", caption, x, Axis("Words recalled", _SHARE_TICKS), series)

    def costs(self) -> list[Bars]:
        """Memory and speed."""
        groups = []
        for name, field in ("peak_memory", "parts"), ("gpu_memory", "gpu_parts"):
            rows = [
                (
                    _name(quant, m),
                    f"{metric(name).format(m.metrics[name])} at {m.settings.get('context')} tokens",
                    {_MEMORY_PARTS.get(k, k): v for k, v in getattr(details_of(m), field).items()},
                )
                for quant, m in self._measured("memory")
                if m.metrics.get(name)
            ]
            groups.append(_bars(metric(name).title, rows))
        for speed in map(metric, _SPEEDS):
            rows = [
                (_name(quant, m), speed.format(m.metrics[speed.name]), {"": m.metrics[speed.name]})
                for quant, m in self._measured("latency")
                if speed.name in m.metrics
            ]
            better = "higher" if speed.higher_is_better else "lower"
            groups.append(_bars(f"{speed.title} ({better} is better)", rows))
        return [group for group in groups if group.bars]

    def _measured(self, kind: str) -> Iterator[tuple[QuantRecord, MeasurementRecord]]:
        return ((q, m) for q in self._quants for m in q.measurements if m.kind == kind)

    def _kld_charts(self, details: Mapping[str, Details]) -> Iterator[Chart]:
        def lines(points: Callable[[Details], Iterable[Point]]) -> list[Series]:
            return finite(Series(n, self.styles[n], list(points(d))) for n, d in details.items())

        def chart(title: str, caption: str, x: Axis, y: str, series: list[Series]) -> Chart:
            values = (point.y for line in series for point in line.points)
            return Chart(title, caption, x, log_axis(y, values), series)

        yield chart(
            "Distribution of KLD",
            "A line that climbs steeply at the right has rare but large slips.",
            Axis("Share of tokens", _PERCENTILE_TICKS, _log_odds),
            "KLD at most",
            lines(
                lambda d: (
                    Point(share, kld, f"{share:g}% of tokens are within {_KLD.format(kld)}")
                    for share, kld in d.kld_percentiles
                    if share >= _PERCENTILE_TICKS[0][0]
                )
            ),
        )
        by_position = lines(lambda d: (_middle(b, "{:,.0f}") for b in d.by_position))
        yield chart(
            "KLD by position",
            "A rising line means that errors build up with the context.",
            linear_axis("Position in the chunk", (p.x for s in by_position for p in s.points)),
            "Mean KLD",
            by_position,
        )
        yield chart(
            "KLD by the baseline's confidence",
            "Damage at the right changes answers that the baseline was sure of.",
            Axis("Probability of the baseline's top token", _SHARE_TICKS),
            "Mean KLD",
            lines(lambda d: (_middle(b, "{:.0%}") for b in d.by_confidence)),
        )


def shade(kld: float | None) -> int:
    """From 0 to 5, on one scale for all quants."""
    return 0 if kld is None else sum(not kld < step for step in SHADE_STEPS)


def _quality_axis(quality: Metric, distances: Sequence[float]) -> Axis:
    if not quality.higher_is_better:
        return log_axis("Mean KLD", distances)
    axis = log_axis("Mean cosine", distances, lambda distance: f"{1 - distance:g}")
    return replace(axis, ticks=axis.ticks[::-1])


def _log_odds(percent: float) -> float:
    share = min(max(percent / 100, 0.1), 0.9997)
    return math.log(share / (1 - share))


def _middle(bin_: Bin, form: str) -> Point:
    span = f"{form.format(bin_.start)} to {form.format(bin_.to)}"
    return Point((bin_.start + bin_.to) / 2, bin_.kld_mean, f"{span}: {_KLD.format(bin_.kld_mean)}")


def _recalled(words: float, share: float) -> Point:
    return Point(words, share, f"{share:.0%} of {words:,g} words")


def _name(quant: QuantRecord, measured: MeasurementRecord) -> str:
    return quant.name if measured.configured else f"{quant.name}, {describe(measured)}"


def _bars(title: str, rows: Iterable[tuple[str, str, Mapping[str, float]]]) -> Bars:
    """Each row is a label, its figure and its parts. What is not finite fills its bar."""
    rows = list(rows)
    totals = (sum(parts.values()) for _, _, parts in rows)
    longest = max((total for total in totals if 0 < total < math.inf), default=1)

    def width(value: float) -> float:
        return round(100 * min(max(value / longest, 0), 1), 2) if math.isfinite(value) else 100

    bars = [
        Bar(label, text, [(part, width(value)) for part, value in parts.items()])
        for label, text, parts in rows
    ]
    return Bars(title, bars, list(dict.fromkeys(p for bar in bars for p, _ in bar.parts if p)))
