"""Several runs as one report, where their figures can stand side by side."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from pytest_quantcheck.common.errors import SettingsError, StorageError
from pytest_quantcheck.common.files import digest
from pytest_quantcheck.common.record import (
    MeasurementRecord,
    Outcome,
    QuantRecord,
    Record,
    Report,
)
from pytest_quantcheck.common.text import quoted
from pytest_quantcheck.engine.options import EngineOptions
from pytest_quantcheck.reports.details import details_of
from pytest_quantcheck.reports.table import corpora_of, measured_metrics, on_corpora

R = TypeVar("R", bound=Record)
Runs = Mapping[str, Report]  # By the name of their file.

_LARGEST_COUNT = 2**63
_MOST_QUANTS, _MOST_METRICS = 1000, 200
_CHUNKING = ("chunk_tokens", "chunks", "passages")
_MACHINE_SETTINGS = ("threads",)
_MOST_DIFFERENCES = 10


def _mean(values: np.ndarray, counts: np.ndarray) -> float:
    return float((values * counts).sum() / counts.sum())


# The metrics whose value on all corpora follows from their values on each. Percentiles do not.
_POOLING: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    **dict.fromkeys(("kld_mean", "top1", "top5", "loss", "token_accuracy", "cosine_mean"), _mean),
    **dict.fromkeys(("perplexity", "perplexity_ratio"), lambda v, n: np.exp(_mean(np.log(v), n))),
    "delta_p_rms": lambda values, counts: np.sqrt(_mean(values**2, counts)),
    "kld_max": lambda values, _: values.max(),
    "cosine_min": lambda values, _: values.min(),
}


def read_report(path: Path) -> Report:
    """A report that every format can be drawn from."""
    report = Report.read(path, "quantcheck report")
    if len(report.quants) > _MOST_QUANTS or len(measured_metrics(report)) > _MOST_METRICS:
        raise StorageError(
            f"{path} is over the limit of {_MOST_QUANTS:,} quants and {_MOST_METRICS} metrics."
        )
    for name, count in Counter(quant.name for quant in report.quants).items():
        if count > 1:
            raise StorageError(f"{path} lists the quant {quoted(name)} more than once.")
    for quant in report.quants:
        figures = list(quant.metrics.items())
        for measured in quant.measurements:
            figures += [("tokens", measured.tokens), *measured.metrics.items()]
            details_of(measured, path)
        for name, value in figures:
            is_count = isinstance(value, int) or name == "file_size"
            if is_count and not abs(value) < _LARGEST_COUNT:
                raise StorageError(f"{path}: {name} of {quant.name} is out of range.")
    return report


def merge(runs: Runs) -> Report:
    reports = list(runs.values())
    if len(reports) == 1:
        return reports[0]
    if found := [*_differing_facts(runs), *_differing_corpora(runs)][:_MOST_DIFFERENCES]:
        lines = "".join(f"\n  {line}" for line in found)
        raise SettingsError(f"These runs cannot be ranked together:{lines}")
    baseline = next((r.baseline for r in reports if r.baseline.sha256), reports[0].baseline)
    baseline = baseline.model_copy(
        update={
            "checks": _distinct(check for r in reports for check in r.baseline.checks),
            "errors": sorted({error for r in reports for error in r.baseline.errors}),
        }
    )
    sound = all(check.passed for check in baseline.checks if check.metric == "baseline")
    engines = [r.engine for r in reports if _ran(r)] or [reports[0].engine]
    builds = sorted({engine.llama_cpp for engine in engines})
    quants = [_merge_quant(parts, sound_baseline=sound) for parts in _by_quant(runs).values()]
    notes = [note for report in reports for note in report.notes]
    if len(builds) > 1:
        notes.append("The runs used different builds of llama.cpp, which can move the figures.")
    if sum(any(m.kind == "latency" for m in _measurements(r)) for r in reports) > 1:
        notes.append("Timings come from several runs. Across them, compare only the speed-ups.")
    return Report(
        format=1,
        quantcheck=", ".join(sorted({r.quantcheck for r in reports if r.quantcheck})),
        baseline=baseline,
        engine=engines[0].model_copy(update={"llama_cpp": ", ".join(builds)}),
        quants=quants,
        other_files={file: why for r in reports for file, why in r.other_files.items()},
        notes=list(dict.fromkeys(notes)),
    )


def _measurements(report: Report) -> Iterator[MeasurementRecord]:
    return (measured for quant in report.quants for measured in quant.measurements)


def _ran(report: Report) -> bool:
    """A run that measured nothing may not have learnt its own engine."""
    return any(quant.metrics or quant.measurements for quant in report.quants)


def _by_quant(runs: Runs) -> dict[str, list[tuple[QuantRecord, set[str]]]]:
    """Each record of a quant, with the corpora that it answers for: all of its run's, or none."""
    found = defaultdict(list)
    for report in runs.values():
        corpora = set(corpora_of(report.quants))
        for quant in report.quants:
            found[quant.name].append((quant, corpora if on_corpora(quant) else set()))
    return found


def _facts(report: Report) -> Iterator[tuple[str, object]]:
    """What must be the same in every run that states it."""
    if report.baseline.sha256:
        yield "The baseline's SHA-256", report.baseline.sha256
    if _ran(report):
        yield "The backend", report.engine.backend
    for quant in report.quants:
        if quant.sha256:
            yield f"The SHA-256 of {quant.name}'s file", quant.sha256
        for m in (measured for measured in quant.measurements if measured.configured):
            corpus = m.corpus if m.kind == "comparison" else f"{m.corpus} ({m.kind})"
            for key, value in m.settings.items():
                if m.corpus and key == "text":
                    yield f"The text of the corpus {corpus}", value
                elif m.corpus and key in _CHUNKING:
                    yield f"The chunking of {corpus} ({key})", value
                elif m.corpus and key not in EngineOptions.model_fields:
                    yield f"The {key} setting of {corpus}", value
                elif m.kind == "generation" and key == "text":
                    yield "The text of the prompts", value
                elif key not in _MACHINE_SETTINGS:
                    yield f"The {key} setting of {quant.name} ({m.kind})", value


def _differing_facts(runs: Runs) -> Iterator[str]:
    stated: dict[str, dict[str, str]] = defaultdict(dict)
    for file, report in runs.items():
        for fact, value in _facts(report):
            stated[fact].setdefault(str(value), file)
    for fact, files in stated.items():
        if len(files) > 1:
            values = ", but ".join(f"{value[:64]} in {file}" for value, file in files.items())
            yield f"{fact} is {values}."


def _differing_corpora(runs: Runs) -> Iterator[str]:
    scored_in = {name: file for file, r in runs.items() for name in corpora_of(r.quants)}
    for name, parts in _by_quant(runs).items():
        own = set().union(*(corpora for _, corpora in parts))
        lacking = [
            f"{corpus} (in {file})" for corpus, file in scored_in.items() if corpus not in own
        ]
        if own and lacking and all(quant.outcome != "error" for quant, _ in parts):
            yield f"{name} was not scored on the corpus {', '.join(lacking)}, as others were."


def _distinct(records: Iterable[R]) -> list[R]:
    return list({record.model_dump_json(): record for record in records}.values())


def _merge_quant(
    parts: Sequence[tuple[QuantRecord, set[str]]], *, sound_baseline: bool
) -> QuantRecord:
    quants = [quant for quant, _ in parts]
    kept: dict[str, MeasurementRecord] = {}
    for measured in sorted((m for q in quants for m in q.measurements), key=lambda m: m.sampled):
        marked = None if measured.configured else measured.settings
        key = digest(measured.kind, measured.corpus, marked)
        pair = sorted([kept.get(key, measured), measured], key=lambda m: -m.tokens)
        extra = pair[1].metrics if pair[0].tokens == pair[1].tokens else {}
        kept[key] = pair[0].model_copy(update={"metrics": extra | pair[0].metrics})
    merged = next((quant for quant in quants if quant.sha256), quants[0]).model_copy(
        update={
            "outcome": _outcome(parts, sound_baseline=sound_baseline),
            "measurements": list(kept.values()),
            "checks": _distinct(check for quant in quants for check in quant.checks),
            "errors": sorted({error for quant in quants for error in quant.errors}),
            "failed_tests": sorted({test for quant in quants for test in quant.failed_tests}),
        }
    )
    _summarize(merged, quants)
    return merged


def _outcome(parts: Sequence[tuple[QuantRecord, set[str]]], *, sound_baseline: bool) -> Outcome:
    """The worst. A pass stands beside "not checked", unless that run left a corpus half done."""
    outcomes = {quant.outcome for quant, _ in parts}
    if "error" in outcomes:
        return "error"
    if "failed" in outcomes:
        return "failed"
    passed_on = set().union(*(corpora for quant, corpora in parts if quant.outcome == "passed"))
    whole = all(corpora <= passed_on for _, corpora in parts)
    return "passed" if "passed" in outcomes and whole and sound_baseline else "not checked"


def _summarize(merged: QuantRecord, quants: Sequence[QuantRecord]) -> None:
    """A quant's own figures pool its corpora."""
    scored = on_corpora(merged)
    per_corpus = {name for quant in quants for m in on_corpora(quant) for name in m.metrics}
    merged.metrics = {
        name: value
        for quant in reversed(quants)
        for name, value in quant.metrics.items()
        if name not in per_corpus
    }
    merged.sampled, merged.tokens = any(m.sampled for m in scored), 0
    for kind in dict.fromkeys(m.kind for m in scored):
        parts = [m for m in scored if m.kind == kind]
        sizes = {m.corpus: m.tokens for m in parts}
        merged.tokens = merged.tokens or sum(sizes.values())
        merged.metrics |= _pooled(parts)
        for quant in reversed(quants):  # A run that scored it all has pooled the tokens themselves.
            if {m.corpus: m.tokens for m in on_corpora(quant) if m.kind == kind} == sizes:
                merged.metrics |= {n: v for n, v in quant.metrics.items() if n in parts[0].metrics}


def _count(measured: MeasurementRecord) -> int:
    """What its means are taken over: tokens, or for embeddings, passages."""
    count = measured.settings.get("passages")
    return count if isinstance(count, int) and 0 < count < _LARGEST_COUNT else measured.tokens


def _pooled(parts: Sequence[MeasurementRecord]) -> dict[str, float]:
    counts = np.array(list(map(_count, parts)), dtype=float)
    with np.errstate(all="ignore"):
        return {
            name: float(pool(np.array([m.metrics[name] for m in parts], dtype=float), counts))
            for name, pool in _POOLING.items()
            if all(name in m.metrics for m in parts)
        }
