"""Making a test per quant and corpus, and adding the built-in checks."""

from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_quantcheck.common.errors import SettingsError
from pytest_quantcheck.plugin import benchmark
from pytest_quantcheck.plugin.builtin_checks import QUANT, BuiltinChecks
from pytest_quantcheck.plugin.fixtures import CORPUS_PARAMETER, QUANT_PARAMETER
from pytest_quantcheck.project.project import Project
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.memory import Memory
from pytest_quantcheck.storage.snapshot import Snapshot


def named_paths(config: pytest.Config) -> list[Path]:
    """The files and folders on the command line."""
    folder = config.invocation_params.dir
    return [folder / argument.partition("::")[0] for argument in config.getoption("file_or_dir")]


def quant_of(item: pytest.Item) -> Quant | None:
    callspec = getattr(item, "callspec", None)
    quant = callspec.params.get(QUANT_PARAMETER) if callspec else item.stash.get(QUANT, None)
    return quant if isinstance(quant, Quant) else None


def is_ours(item: pytest.Item) -> bool:
    fixtures = {QUANT_PARAMETER, CORPUS_PARAMETER, "baseline_model"}
    uses_fixture = not fixtures.isdisjoint(getattr(item, "fixturenames", ()))
    return uses_fixture or item.get_closest_marker("quantcheck_builtin") is not None


class Collection:
    def __init__(self, project: Project, snapshot: Snapshot | None, *, updating: bool) -> None:
        self._project, self._snapshot, self._updating = project, snapshot, updating
        self._clocked: set[object] = set()
        self.misconfigured = False

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and self._project.quants:
            paths = named_paths(collector.config)
            if not (paths and all(path.is_file() for path in paths)):
                checks = BuiltinChecks.from_parent(
                    collector,
                    name="quantcheck",
                    nodeid="quantcheck",
                    project=self._project,
                    snapshot=self._snapshot,
                    updating=self._updating,
                )
                report.result.insert(0, checks)
        return report

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        try:
            self._parametrize(metafunc)
        except SettingsError as error:
            self.misconfigured = True
            message = f"{metafunc.definition.nodeid}: {error}"
            raise pytest.Collector.CollectError(message) from None
        if {"latency", QUANT_PARAMETER} <= {*metafunc.fixturenames} and (
            "benchmark" not in metafunc.fixturenames and benchmark.is_available(metafunc.config)
        ):
            self._clocked.add(metafunc.function)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if isinstance(item, pytest.Function) and item.function in self._clocked:
            benchmark.attach(item, "prompt and generation")

    def _parametrize(self, metafunc: pytest.Metafunc) -> None:
        project, fixtures = self._project, metafunc.fixturenames
        marks = list(metafunc.definition.iter_markers("quant"))  # Nearest first.
        overrides = {key: value for mark in reversed(marks) for key, value in mark.kwargs.items()}
        patterns = next((mark.args for mark in marks if mark.args), ())
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise SettingsError(f"The quant marker takes patterns as separate strings: {patterns}")
        quants = [
            quant.under(quant.settings.with_marker(overrides, project.root)) if overrides else quant
            for quant in project.select(patterns, "The quant marker")
        ]
        if QUANT_PARAMETER in fixtures:
            for quant in quants if "memory" in fixtures else ():
                Memory(quant)  # Refuses a quant whose context is not set.
            metafunc.parametrize(
                QUANT_PARAMETER, quants, indirect=True, ids=[q.name for q in quants]
            )
        if CORPUS_PARAMETER in fixtures:
            corpora = project.calibration(project.settings.with_marker(overrides, project.root))
            metafunc.parametrize(
                CORPUS_PARAMETER, list(corpora.values()), indirect=True, ids=list(corpora)
            )
