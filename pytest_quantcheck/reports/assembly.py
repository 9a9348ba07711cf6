"""From what each test saw to the one result record."""

import base64
import io
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version

import numpy as np

from pytest_quantcheck.checks.snapshot_gate import baseline_entry
from pytest_quantcheck.common.errors import QuantcheckError
from pytest_quantcheck.common.files import digest
from pytest_quantcheck.common.record import (
    BaselineRecord,
    Check,
    EngineRecord,
    MeasurementRecord,
    Outcome,
    QuantRecord,
    Record,
    Report,
)
from pytest_quantcheck.project.journal import Journal
from pytest_quantcheck.project.project import Project
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.reports.notes import notes_on
from pytest_quantcheck.results.catalog import KINDS


class Measured(Record):
    quant: str
    record: MeasurementRecord
    rows: str | None = None  # Its raw values, since percentiles cannot be pooled from summaries.


class Observation(Record):
    """One phase of one test. It travels as a JSON string, the one safe form under xdist."""

    test: str
    quant: str | None = None
    planned: int = 0  # How many tests of this run are about that quant.
    finished: bool = False
    skipped: bool = False
    failed: bool = False
    error: str | None = None
    measurements: list[Measured] = []
    checks: list[tuple[str | None, Check]] = []

    def take(self, journal: Journal, *, pooling: bool) -> None:
        for measurement, quant in list(journal.measurements.items()):
            with suppress(QuantcheckError):  # The test itself has reported that.
                rows = measurement.rows() if pooling else None
                encoded = None if rows is None else _encode(rows)
                self.measurements.append(
                    Measured(quant=quant, record=measurement.record(), rows=encoded)
                )
        self.checks = list(journal.checks)
        for _, check in self.checks:
            check.expected_failure = not check.passed and not self.failed
        journal.measurements.clear()
        journal.checks.clear()


def _encode(rows: np.ndarray) -> str:
    np.save(buffer := io.BytesIO(), rows, allow_pickle=False)
    return base64.b64encode(buffer.getbuffer()).decode()


def _decode(text: str) -> np.ndarray:
    rows: np.ndarray = np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
    return rows


class Ledger:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._observations: list[Observation] = []
        self._measured: dict[str, Measured] = {}

    @property
    def checked_anything(self) -> bool:
        return any(seen.finished or seen.failed for seen in self._observations)

    def add(self, seen: Observation) -> None:
        for measured in seen.measurements:
            record = measured.record
            key = digest(
                measured.quant, record.kind, record.corpus, record.settings, record.configured
            )
            kept = self._measured.setdefault(key, measured)
            if record.tokens > kept.record.tokens:  # A larger sample.
                self._measured[key] = measured
            elif record.tokens == kept.record.tokens:
                kept.record.metrics = record.metrics | kept.record.metrics
        seen.measurements = []
        self._observations.append(seen)

    def add_crash(self, test: str) -> None:
        """A test whose process died, and so sent nothing."""
        for quant in {seen.quant for seen in self._observations if seen.test == test}:
            error = f"The pytest worker died during {test}."
            self.add(Observation(test=test, quant=quant, failed=True, error=error))

    def report(self) -> Report:
        project, baseline = self._project, self._baseline()
        engine = EngineRecord(llama_cpp="unknown", backend="unknown")
        with suppress(QuantcheckError):
            build = project.runtime.build
            engine = EngineRecord(
                llama_cpp=build.commit,
                llama_cpp_python=build.binding,
                backend=project.runtime.backend,
            )
        sound = all(check.passed for check in baseline.checks if check.metric == "baseline")
        quants = [self._quant(quant, sound_baseline=sound) for quant in project.quants.values()]
        return Report(
            format=1,
            quantcheck=version("pytest-quantcheck"),
            baseline=baseline,
            engine=engine,
            quants=quants,
            other_files=project.other_files,
            notes=list(notes_on(project, quants)),
        )

    def _checks(self, quant: str | None) -> list[Check]:
        checks = (
            check for seen in self._observations for name, check in seen.checks if name == quant
        )
        distinct = {check.model_dump_json(): check for check in checks}.values()
        return sorted(
            distinct, key=lambda check: (check.corpus is None, check.corpus, check.metric)
        )

    def _errors(self, quant: str | None) -> list[str]:
        return sorted(
            {seen.error for seen in self._observations if seen.error and seen.quant == quant}
        )

    def _baseline(self) -> BaselineRecord:
        model = self._project.baseline
        record = BaselineRecord(
            name=model.name,
            file=model.source.label,
            checks=self._checks(None),
            errors=self._errors(None),
        )
        if self.checked_anything:
            with suppress(QuantcheckError):
                facts = baseline_entry(model.source).model_dump() | {"file_size": model.source.size}
                record = record.model_copy(update=facts)
        return record

    def _quant(self, quant: Quant, *, sound_baseline: bool) -> QuantRecord:
        own = [seen for seen in self._observations if seen.quant == quant.name]
        record = QuantRecord(
            name=quant.name,
            file=quant.source.label,
            checks=self._checks(quant.name),
            errors=self._errors(quant.name),
            failed_tests=sorted({seen.test for seen in own if seen.failed and not seen.error}),
        )
        record.outcome = _outcome(record, own, sound_baseline=sound_baseline)
        corpora = list(self._project.corpora)
        measured = sorted(
            (m for m in self._measured.values() if m.quant == quant.name),
            key=lambda m: (
                m.record.kind != "comparison",
                not m.record.configured,
                corpora.index(m.record.corpus) if m.record.corpus in corpora else len(corpora),
                m.record.kind,
                digest(m.record.settings),
            ),
        )
        _summarize(record, [m for m in measured if m.record.configured])
        record.measurements = [m.record for m in measured if m.record.kind != "size"]
        return record


def _outcome(record: QuantRecord, own: list[Observation], *, sound_baseline: bool) -> Outcome:
    if record.errors:
        return "error"
    if record.failed_tests or any(not c.passed and not c.expected_failure for c in record.checks):
        return "failed"
    accounted_for = {seen.test for seen in own if seen.finished or seen.skipped}
    complete = any(seen.finished for seen in own) and len(accounted_for) >= own[0].planned
    return "passed" if complete and sound_baseline else "not checked"


def _summarize(quant: QuantRecord, configured: Iterable[Measured]) -> None:
    """A quant's own figures pool its corpora."""
    configured = list(configured)
    for kind, count in Counter(m.record.kind for m in configured).items():
        parts = [m for m in configured if m.record.kind == kind]
        first = parts[0].record
        if count == 1:
            quant.metrics = quant.metrics | first.metrics
        else:
            rows = np.concatenate([_decode(m.rows) for m in parts if m.rows])
            quant.metrics = quant.metrics | KINDS[kind].measurement.pool(rows)
        if kind == "size":
            quant.sha256, quant.tensor_types = (
                first.details["sha256"],
                first.details["tensor_types"],
            )
        if first.corpus and not quant.tokens:
            quant.tokens = sum(m.record.tokens for m in parts)
        quant.sampled |= any(m.record.sampled for m in parts)
