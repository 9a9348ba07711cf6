"""The built-in checks: which there are for a project, and what each one calls."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from pytest_quantcheck.checks.limits import kinds_to_check, kinds_to_snapshot, limits_for
from pytest_quantcheck.checks.snapshot_gate import assert_no_drift, assert_same_repo
from pytest_quantcheck.checks.soundness import assert_baseline_is_sound, assert_integrity
from pytest_quantcheck.checks.training import hold_baseline, hold_quant
from pytest_quantcheck.checks.verdict import judge, judge_problems
from pytest_quantcheck.project.project import Project
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.project.training import read_training_log, training_corpus
from pytest_quantcheck.results.catalog import KINDS, measurements_of
from pytest_quantcheck.results.comparison import Comparison
from pytest_quantcheck.results.latency import Latency
from pytest_quantcheck.results.measurement import Measurement
from pytest_quantcheck.storage.snapshot import Snapshot


@dataclass(frozen=True)
class BuiltinCheck:
    name: str
    run: Callable[[], None]
    quant: Quant | None = None  # None for a check of the baseline.
    detail: str | None = None
    timed: Latency | None = None


@dataclass
class Plan:
    project: Project
    snapshot: Snapshot | None
    updating: bool
    checks_baseline: bool = True  # False once -k or --lf has left that test out.

    def __iter__(self) -> Iterator[BuiltinCheck]:
        project = self.project
        yield BuiltinCheck("baseline", partial(assert_baseline_is_sound, project))
        if self.snapshot and not self.updating:
            yield BuiltinCheck("inventory", partial(assert_same_repo, project, self.snapshot))
        for quant in project.quants.values():
            yield BuiltinCheck("integrity", partial(self._assert_integrity, quant), quant)
            yield from self._measurement_checks(quant)
        if settings := project.settings.training_log:
            yield from self._training_checks(settings.tolerance)

    def _measurement_checks(self, quant: Quant) -> Iterator[BuiltinCheck]:
        checked, held = kinds_to_check(quant), kinds_to_snapshot(quant) if self.snapshot else {}
        for kind in (kind for kind in KINDS if kind in checked or kind in held):
            name = KINDS[kind].check
            for measurement in measurements_of(kind, quant, self.project.corpora):
                if kind in checked:
                    run = partial(self._against_limits, measurement, kind)
                    timed = measurement if isinstance(measurement, Latency) else None
                    yield BuiltinCheck(name, run, quant, measurement.corpus, timed)
                if kind in held:
                    run = partial(self._against_snapshot, measurement, kind, held[kind])
                    parts = (measurement.corpus, None if kind == "comparison" else name)
                    yield BuiltinCheck("snapshot", run, quant, "-".join(filter(None, parts)))

    def _training_checks(self, tolerances: dict[str, float]) -> Iterator[BuiltinCheck]:
        log, data = read_training_log(self.project), training_corpus(self.project)
        yield BuiltinCheck("training_log", partial(hold_baseline, data, log, tolerances))
        for quant in self.project.quants.values():
            run = partial(hold_quant, Comparison(quant, data), log, tolerances, "settings")
            yield BuiltinCheck("training_log", run, quant, data.name)

    def _assert_integrity(self, quant: Quant) -> None:
        assert_integrity(quant, [data.corpus for data in self.project.corpora.values()])

    def _against_limits(self, measurement: Measurement, kind: str) -> None:
        if measurement.corpus and not self.checks_baseline:
            assert_baseline_is_sound(self.project)  # Agreeing with a broken one proves nothing.
        _assert_limits(measurement, kind)

    def _against_snapshot(self, measurement: Measurement, kind: str, names: Sequence[str]) -> None:
        assert self.snapshot
        if not self.updating:
            assert_no_drift(measurement, names, self.snapshot)
            return
        # Whatever -k has left out, nothing broken may be recorded.
        quant = measurement.quant
        assert_baseline_is_sound(self.project)
        self._assert_integrity(quant)
        for name in names:
            measurement.estimate(name)
        _assert_limits(measurement, kind)
        judge_problems(quant.runtime, quant.name, "snapshot", [], corpus=measurement.corpus)


def _assert_limits(measurement: Measurement, kind: str) -> None:
    if limits := limits_for(measurement, kind):
        judge(measurement, limits)
    elif measurement.corpus:
        _ = measurement.metrics  # With every limit lifted, it must still run without error.
