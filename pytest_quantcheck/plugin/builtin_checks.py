"""The built-in checks: ordinary test items, a few per quant."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pytest

from pytest_quantcheck.checks.limits import kinds_to_check, kinds_to_snapshot, limits_for
from pytest_quantcheck.checks.snapshot_gate import assert_no_drift, assert_same_repo
from pytest_quantcheck.checks.soundness import assert_baseline_is_sound, assert_integrity
from pytest_quantcheck.checks.training import hold_baseline, hold_quant
from pytest_quantcheck.checks.verdict import judge
from pytest_quantcheck.common.errors import CheckFailed
from pytest_quantcheck.common.text import printable
from pytest_quantcheck.plugin import benchmark
from pytest_quantcheck.project.project import Project
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.project.training import read_training_log, training_corpus
from pytest_quantcheck.results.catalog import KINDS, measurements_of
from pytest_quantcheck.results.comparison import Comparison
from pytest_quantcheck.results.latency import Latency
from pytest_quantcheck.results.measurement import Measurement
from pytest_quantcheck.storage.snapshot import Snapshot

QUANT = pytest.StashKey[Quant]()


class BuiltinCheck(pytest.Function):
    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException]) -> Any:  # type: ignore[override]
        """There is no code of the user's to show, so the message stands alone."""
        if isinstance(excinfo.value, CheckFailed):
            return str(excinfo.value)
        return super().repr_failure(excinfo)

    def reportinfo(self) -> tuple[str, int, str]:
        return self.nodeid.partition("::")[0], 0, self.name


class BuiltinChecks(pytest.Collector):
    def __init__(
        self, *, project: Project, snapshot: Snapshot | None, updating: bool, **node: Any
    ) -> None:
        super().__init__(**node)
        self._project, self._snapshot, self._updating = project, snapshot, updating
        self._corpora = [data.corpus for data in project.corpora.values()]

    def collect(self) -> Iterator[pytest.Item]:
        project = self._project
        yield self._item("baseline", partial(assert_baseline_is_sound, project))
        if self._snapshot and not self._updating:
            yield self._item("snapshot", partial(assert_same_repo, project, self._snapshot))
        for quant in project.quants.values():
            yield self._item("integrity", partial(assert_integrity, quant, self._corpora), quant)
            yield from self._checks_of(quant)
        if settings := project.settings.training_log:
            yield from self._training_checks(settings.tolerance)

    def _training_checks(self, tolerances: dict[str, float]) -> Iterator[pytest.Item]:
        project = self._project
        log, data = read_training_log(project), training_corpus(project)
        yield self._item("training_log", partial(hold_baseline, data, log, tolerances))
        for quant in project.quants.values():
            check = partial(hold_quant, Comparison(quant, data), log, tolerances, "settings")
            yield self._item("training_log", check, quant, data.name)

    def _checks_of(self, quant: Quant) -> Iterator[pytest.Item]:
        checked, held = kinds_to_check(quant), kinds_to_snapshot(quant) if self._snapshot else {}
        for kind in (kind for kind in KINDS if kind in checked or kind in held):
            name = KINDS[kind].check
            for measurement in measurements_of(kind, quant, self._project.corpora):
                if kind in checked:
                    check = partial(_assert_limits, measurement, kind)
                    timed = measurement if isinstance(measurement, Latency) else None
                    yield self._item(name, check, quant, measurement.corpus, timed)
                if kind in held:
                    check = partial(self._against_snapshot, measurement, kind, held[kind])
                    yield self._item("snapshot", check, quant, measurement.corpus or name)

    def _against_snapshot(self, measurement: Measurement, kind: str, names: Sequence[str]) -> None:
        assert self._snapshot
        if not self._updating:
            return assert_no_drift(measurement, names, self._snapshot)
        # Whatever -k has left out, nothing broken may be recorded.
        assert_baseline_is_sound(self._project)
        assert_integrity(measurement.quant, self._corpora)
        for name in names:
            measurement.estimate(name)
        return _assert_limits(measurement, kind)

    def _item(
        self,
        check: str,
        call: Callable[[], None],
        quant: Quant | None = None,
        detail: str | None = None,
        timed: Latency | None = None,
    ) -> pytest.Item:
        def test(request: pytest.FixtureRequest) -> None:
            try:
                call()
            finally:
                if timed and timed.is_measured:
                    benchmark.submit(request, timed, check)

        if timed and benchmark.is_available(self.config):
            test = pytest.mark.usefixtures("benchmark")(benchmark.clock_mark(check)(test))
        name = f"test_{check}"
        if quant:
            name += printable(f"[{quant.name}-{detail}]" if detail else f"[{quant.name}]")
        item = BuiltinCheck.from_parent(self, name=name, callobj=test)
        item.add_marker("quantcheck_builtin")
        if quant:
            item.stash[QUANT] = quant
        return item


def _assert_limits(measurement: Measurement, kind: str) -> None:
    if isinstance(measurement, Comparison):
        measurement.quant.require_decoder()
    if limits := limits_for(measurement, kind):
        judge(measurement, limits)
    elif measurement.corpus:
        _ = measurement.metrics  # With every limit lifted, it must still run without error.
