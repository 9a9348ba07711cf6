"""The table of all quants and the words that explain it, for every format of report."""

from collections.abc import Mapping
from dataclasses import dataclass

from pytest_quantcheck.common.metrics import metric
from pytest_quantcheck.common.record import MeasurementRecord, QuantRecord, Report
from pytest_quantcheck.common.text import shares

# Each is shown if any quant has it. The heading comes with what it means.
COLUMNS = {
    "file_size": ("Size", ""),
    "bits_per_weight": ("Bits/weight", ""),
    "kld_mean": (
        "Mean KLD",
        "how far the quant's next-token predictions are from the baseline's. "
        "0 is identical, and lower is better.",
    ),
    "kld_p99": ("p99 KLD", "the same, at the point that only the worst 1% of tokens exceed."),
    "top1": ("Same top token", "how often both models would pick the same next token."),
    "perplexity_ratio": ("PPL ratio", "how much more the text surprises the quant. 1 is no more."),
    "peak_memory": ("Memory", "the peak of a process that loads the quant and fills its context."),
    "prefill_rate": ("Prefill", ""),
    "decode_rate": ("Decode", ""),
}
SAMPLED_MARK = "~"
_USUAL_SETTINGS = {"gpu_layers": -1, "flash_attention": None, "kv_cache": "f16", "batch": 512}


@dataclass(frozen=True)
class Row:
    label: str
    outcome: str  # Empty in a row that details the quant above it.
    cells: list[str]


@dataclass(frozen=True)
class Table:
    metrics: list[str]
    rows: list[Row]

    @property
    def headings(self) -> list[str]:
        return ["Quant", "Result", *(COLUMNS[name][0] for name in self.metrics)]

    @property
    def legend(self) -> list[tuple[str, str]]:
        return [COLUMNS[name] for name in self.metrics if COLUMNS[name][1]]


def quant_table(report: Report) -> Table:
    """Largest quant first. Below each: its corpora if several, and what markers measured."""
    present = {name for quant in report.quants for name in quant.metrics}
    present |= {name for q in report.quants for m in q.measurements for name in m.metrics}
    metrics = [name for name in COLUMNS if name in present]

    def cells(values: Mapping[str, float], sampled: bool) -> list[str]:
        return [
            SAMPLED_MARK * (sampled and metric(name).kind == "comparison")
            + metric(name).format(values[name])
            if name in values
            else ""
            for name in metrics
        ]

    rows = []
    for quant in sorted(report.quants, key=lambda quant: -quant.metrics.get("file_size", 0)):
        rows.append(Row(quant.name, quant.outcome, cells(quant.metrics, quant.sampled)))
        several = len({m.corpus for m in quant.measurements if m.corpus and m.configured}) > 1
        for measured in quant.measurements:
            shown = cells(measured.metrics, measured.sampled)
            if any(shown) and (not measured.configured or (measured.corpus and several)):
                rows.append(Row(describe(measured), "", shown))
    return Table(metrics, rows)


def describe(measured: MeasurementRecord) -> str:
    """Its corpus, and whatever a marker may have set."""
    if measured.configured:
        return measured.corpus or measured.kind
    usual = _USUAL_SETTINGS | {
        "chunk_tokens": 512,
        "context": None,
        "depth": 0,
        "prompt_tokens": 512,
    }
    marked = (f"{k}={v}" for k, v in measured.settings.items() if v != usual.get(k, v))
    chunks = [f"chunks={measured.settings['chunks']}"] if "chunks" in measured.settings else []
    return f"{measured.corpus or measured.kind} ({', '.join([*marked, *chunks]) or 'marker'})"


def conditions(report: Report) -> str:
    """What was compared with what, on which text and engine."""
    scored: dict[str, MeasurementRecord] = {}
    for measured in (m for quant in report.quants for m in quant.measurements):
        if measured.corpus and measured.configured:
            kept = scored.setdefault(measured.corpus, measured)
            scored[measured.corpus] = max(kept, measured, key=lambda m: m.tokens)
    texts = ", ".join(
        f"{name} ({'up to ' * m.sampled}{m.tokens:,} tokens)" for name, m in scored.items()
    )
    return (
        f"Compared with {report.baseline.file or report.baseline.name}"
        + (f" on {texts}" if texts else "")
        + f", with llama.cpp {report.engine.llama_cpp} on {report.engine.backend}."
    )


def caveats(report: Report) -> list[str]:
    """What a reader must know before trusting the word "passed"."""
    lines = list(report.notes)
    if any(m.sampled for quant in report.quants for m in quant.measurements):
        lines.append(
            f"{SAMPLED_MARK} marks figures from a sample: early stopping scored part of the text."
        )
    if loose := [quant.name for quant in report.quants if _only_met_defaults(quant)]:
        passed = sum(quant.outcome == "passed" for quant in report.quants)
        which = "" if len(loose) == passed else f" ({', '.join(loose)})"
        lines.append(
            f'Passing the default limits{which} means "not broken", and no more. To hold quants to '
            "their present quality, record a snapshot with --quantcheck-update."
        )
    return lines


def _only_met_defaults(quant: QuantRecord) -> bool:
    sources = {check.source for check in quant.checks if check.corpus}
    return quant.outcome == "passed" and sources == {"default"}


def problems(report: Report) -> list[str]:
    """One line per error and per failed check."""
    lines = [error.splitlines()[0] for error in report.baseline.errors]
    lines += [check.message for check in report.baseline.checks if not check.passed]
    for quant in report.quants:
        lines += [f"{quant.name}: {error.splitlines()[0]}" for error in quant.errors]
        failed = [check for check in quant.checks if not check.passed]
        lines += ["Expected failure: " * c.expected_failure + c.message for c in failed]
        if all(check.expected_failure for check in failed):
            lines += [f"{quant.name}: {test} failed" for test in quant.failed_tests]
    return list(dict.fromkeys(lines))


def contents(report: Report) -> list[tuple[str, str]]:
    """What each quant really holds: a "Q4_K_M" is often mostly something else."""
    return [
        (quant.name, shares(quant.tensor_types)) for quant in report.quants if quant.tensor_types
    ]
