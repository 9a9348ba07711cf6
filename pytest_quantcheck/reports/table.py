"""The tables of quants, for every format of report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_quantcheck.common.metrics import METRICS, Metric, Unit, metric
from pytest_quantcheck.common.record import MeasurementRecord, QuantRecord, Report

# Each is shown if any quant has it. The heading comes with what it means.
COLUMNS = {
    "file_size": ("Size", ""),
    "bits_per_weight": ("Bits per weight", ""),
    "kld_mean": (
        "Mean KLD",
        "how far the quant's next-token predictions are from the baseline's (KL divergence). "
        "0 is identical, under 0.01 is near lossless, and over 0.3 is a heavy loss.",
    ),
    "kld_p99": ("p99 KLD", "the rare, large slips. One token in 100 is further off than this."),
    "top1": ("Same top token", "how often both models would pick the same next token."),
    "perplexity_ratio": (
        "Perplexity ratio",
        "how much more the text surprises the quant than the baseline. 1 is no more.",
    ),
    "cosine_mean": (
        "Mean cosine",
        "how closely the quant's embeddings point the way of the baseline's. 1 is identical.",
    ),
    "cosine_min": ("Lowest cosine", "the same, for the text that fares worst."),
    "neighbor_overlap": (
        "Same neighbors",
        "how many of a text's nearest texts are the same under both models.",
    ),
    "recall": (
        "Recall",
        "how much of a list in its prompt the quant repeats, at its worst length.",
    ),
    "recall_drop": ("Recall drop", "how far it falls behind the baseline in that, at most."),
    "first_divergent_token": (
        "First divergence",
        "how many tokens the quant typically writes before it parts from the baseline.",
    ),
    "ends_turn": ("Ends turn", "how often the quant ends its answer, where the baseline does."),
    "peak_memory": ("Memory", "the peak of a process that loads the quant and fills its context."),
    "prefill_rate": ("Prefill", "how fast the quant reads a prompt."),
    "decode_rate": ("Decode", "how fast it writes."),
}
SAMPLED_MARK = "~"
_USUAL_SETTINGS = {
    "gpu_layers": -1,
    "flash_attention": None,
    "kv_cache": "f16",
    "batch": 512,
    "chunk_tokens": 512,
    "context": None,
    "depth": 0,
    "prompt_tokens": 512,
    "chunks": None,
}


@dataclass(frozen=True)
class Cell:
    text: str = ""
    missed: bool = False  # Whether this figure failed a check.


@dataclass(frozen=True)
class Row:
    label: str
    outcome: str  # Empty in a row that details the quant above it.
    cells: list[Cell]


@dataclass(frozen=True)
class Table:
    metrics: list[str]
    rows: list[Row]

    @property
    def headings(self) -> list[str]:
        return ["Quant", "Result", *(_column(name)[0] for name in self.metrics)]

    @property
    def legend(self) -> list[tuple[str, str]]:
        return [column for column in map(_column, self.metrics) if column[1]]


def shown_metric(name: str) -> Metric:
    """A report from a later release may hold a metric that this one does not know."""
    try:
        return metric(name)
    except ValueError:
        return Metric(name, name, "unknown", Unit.NUMBER)


def heading(title: str) -> str:
    is_symbol = not title.partition(" ")[0].isalpha()  # As "p99" is.
    return title if is_symbol else title[:1].upper() + title[1:]


def _column(name: str) -> tuple[str, str]:
    return COLUMNS.get(name) or (heading(shown_metric(name).title), "")


def by_size(report: Report) -> list[QuantRecord]:
    """Largest first."""
    return sorted(report.quants, key=lambda quant: (-quant.metrics.get("file_size", 0), quant.name))


def on_corpora(quant: QuantRecord) -> list[MeasurementRecord]:
    """What was measured on a corpus under the configured settings."""
    return [measured for measured in quant.measurements if measured.corpus and measured.configured]


def corpora_of(quants: Iterable[QuantRecord]) -> list[str]:
    return list(dict.fromkeys(str(m.corpus) for quant in quants for m in on_corpora(quant)))


def measured_metrics(report: Report) -> list[str]:
    """In the order of the metric table."""
    present = {name for quant in report.quants for name in quant.metrics}
    present |= {name for q in report.quants for m in q.measurements for name in m.metrics}
    return [*(name for name in METRICS if name in present), *sorted(present - METRICS.keys())]


def quant_table(report: Report, also: Iterable[str] = ()) -> Table:
    """The usual columns, any metric that has a limit, and any kind of metric that has no column."""
    present = measured_metrics(report)
    usual = [name for name in COLUMNS if name in present]
    kinds = {shown_metric(name).kind for name in usual}
    asked = {check.metric for quant in report.quants for check in quant.checks}.union(also)
    others = [name for name in present if name in asked or shown_metric(name).kind not in kinds]
    return _table(report, list(dict.fromkeys([*usual, *others])))


def remaining_table(report: Report) -> Table:
    """Every metric that `quant_table` leaves out."""
    shown = set(quant_table(report).metrics)
    return _table(report, [name for name in measured_metrics(report) if name not in shown])


def _table(report: Report, names: Sequence[str]) -> Table:
    several = len(corpora_of(report.quants)) > 1
    rows = [row for quant in by_size(report) for row in _rows(quant, names, by_corpus=several)]
    return Table(list(names), rows)


def _rows(quant: QuantRecord, names: Sequence[str], *, by_corpus: bool) -> Iterator[Row]:
    """The quant, and below it its corpora and what markers measured."""
    missed = {(check.metric, check.value) for check in quant.checks if not check.passed}
    sampled = {name for m in on_corpora(quant) if m.sampled for name in m.metrics}

    def cell(name: str, value: float, is_sampled: bool) -> Cell:
        text = SAMPLED_MARK * is_sampled + shown_metric(name).format(value)
        return Cell(text, (name, value) in missed)

    def row(label: str, outcome: str, cells: Mapping[str, Cell]) -> Row:
        return Row(label, outcome, [cells.get(name, Cell()) for name in names])

    own = {name: cell(name, value, name in sampled) for name, value in quant.metrics.items()}
    yield row(quant.name, quant.outcome, own)
    below: dict[tuple[str, str], dict[str, Cell]] = {}
    for m in quant.measurements:
        if not m.configured or (m.corpus and by_corpus):
            cells = below.setdefault((describe(m), "" if m.configured else repr(m.settings)), {})
            cells |= {name: cell(name, value, m.sampled) for name, value in m.metrics.items()}
    for (label, _), cells in below.items():
        if not cells.keys().isdisjoint(names):
            yield row(label, "", cells)


def describe(measured: MeasurementRecord) -> str:
    """Its corpus, and whatever a marker may have set."""
    subject = measured.corpus or measured.kind
    if measured.configured:
        return subject
    marked = (f"{k}={v}" for k, v in measured.settings.items() if v != _USUAL_SETTINGS.get(k, v))
    return f"{subject} ({', '.join(marked) or 'marker'})"
