"""Holding quants to their snapshot."""

from collections.abc import Iterator, Sequence

from pytest_quantcheck.checks.drift import drift_limit
from pytest_quantcheck.checks.verdict import Limit, judge, judge_problems
from pytest_quantcheck.common.metrics import metric
from pytest_quantcheck.measurements.integrity.metadata import chat_template_hash
from pytest_quantcheck.measurements.integrity.tokenizer import tokenizer_hash
from pytest_quantcheck.project.project import Project
from pytest_quantcheck.project.sources.local import Source
from pytest_quantcheck.results.measurement import Measurement
from pytest_quantcheck.storage.snapshot import BaselineEntry, Snapshot, entry_name, short_hash

_HOW_TO_RECORD = (
    "If this run is right, record it with `pytest --quantcheck --quantcheck-update`. For another "
    "machine's run, give its --quantcheck-json file to `quantcheck snapshot accept REPORT.json`."
)


def baseline_entry(source: Source) -> BaselineEntry:
    return BaselineEntry(
        sha256=source.sha256,
        tokenizer=tokenizer_hash(source.header),
        chat_template=chat_template_hash(source.header),
    )


def assert_no_drift(measurement: Measurement, names: Sequence[str], snapshot: Snapshot) -> None:
    __tracebackhide__ = True
    quant, runtime = measurement.quant, measurement.runtime
    try:
        recorded, tokens = _recorded(measurement, names, snapshot)
    except LookupError as gap:
        for name in names:
            measurement.estimate(name)  # So that this run's report can be accepted.
        problem = f"{measurement.subject}: the snapshot {gap}."
        judge_problems(
            runtime, quant.name, "snapshot", [problem], _HOW_TO_RECORD, measurement.corpus
        )
        return
    settings = quant.settings.snapshot
    limits = {
        name: Limit(drift_limit(metric(name), value, tokens, settings), "snapshot", value)
        for name, value in recorded.items()
    }
    judge(measurement, limits, _HOW_TO_RECORD)


def _recorded(
    measurement: Measurement, names: Sequence[str], snapshot: Snapshot
) -> tuple[dict[str, float], int]:
    """The recorded values and the tokens behind them. A LookupError says what is lacking."""
    quant, backend = measurement.quant, measurement.runtime.backend
    if backend not in snapshot.backends:
        raise LookupError(f"has no entry for the backend {backend}")
    entry = snapshot.backends[backend].quants.get(quant.name)
    if not entry:
        raise LookupError(f"has no entry for this quant on {backend}")
    values, tokens = entry.metrics, 0
    if "text" in measurement.protocol:
        on_corpus = entry.corpora.get(entry_name(measurement.kinds[0], measurement.corpus))
        if not on_corpus:
            raise LookupError(f"has no entry for this corpus on {backend}")
        if on_corpus.baseline != short_hash(quant.baseline.source.sha256):
            raise LookupError("was recorded against another baseline")
        if on_corpus.text != measurement.protocol["text"]:
            raise LookupError(
                "was recorded on other text, or with other `chunks` or `chunk_tokens`"
            )
        values, tokens = on_corpus.metrics, on_corpus.tokens
    if lacking := [name for name in names if name not in values]:
        raise LookupError(f"has no entry for {', '.join(lacking)}")
    return {name: values[name] for name in names}, tokens


def assert_same_repo(project: Project, snapshot: Snapshot) -> None:
    """The baseline is the recorded one, and no recorded quant has gone."""
    __tracebackhide__ = True
    problems = [*_baseline_changes(project, snapshot), *vanished_quants(project, snapshot)]
    judge_problems(project.runtime, None, "snapshot", problems, _HOW_TO_RECORD)


def _baseline_changes(project: Project, snapshot: Snapshot) -> Iterator[str]:
    source = project.baseline.source
    if recorded := snapshot.backends.get(project.runtime.backend):
        parts = {"tokenizer": "tokenizer", "chat_template": "chat template", "sha256": "file"}
        for key, found in baseline_entry(source):
            if found != (was := getattr(recorded.baseline, key)):
                yield (
                    f"The {parts[key]} of the baseline {source.label} has changed since the "
                    f"snapshot: its hash is {short_hash(found)}, not {short_hash(was)}."
                )


def vanished_quants(project: Project, snapshot: Snapshot) -> Iterator[str]:
    recorded = snapshot.backends.get(project.runtime.backend)
    for name, entry in recorded.quants.items() if recorded and not project.is_narrowed else ():
        if name not in project.quants:
            yield (
                f"{name} ({entry.file}) is in the snapshot, but has vanished. "
                f"If that is meant, run `quantcheck snapshot remove {name}`."
            )
