"""What assertions, snapshots and reports need of any measurement."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from pytest_quantcheck.common.metrics import Metric, metric, names_of
from pytest_quantcheck.common.record import MeasurementRecord
from pytest_quantcheck.common.text import printable
from pytest_quantcheck.measurements.statistics import Estimate
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.integrity import Integrity


class Measurement(ABC):
    """One quant, measured on first use."""

    kinds: ClassVar[tuple[str, ...]]  # It gives the metrics of these kinds.
    corpus: str | None = None
    sampled = False

    def __init__(self, quant: Quant) -> None:
        self.quant, self.runtime = quant, quant.runtime
        self._estimates: dict[str, Estimate] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.subject}>"

    @property
    def subject(self) -> str:
        return f"{self.quant.name} on {self.corpus}" if self.corpus else self.quant.name

    @property
    def protocol(self) -> dict[str, object]:
        """What it is measured on. With a corpus, `text` is a digest of that."""
        return {}

    @property
    def metrics(self) -> dict[str, float]:
        return {name: self.estimate(name).value for name in names_of(*self.kinds)}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """95% intervals, for the metrics that have one."""
        estimates = {name: self.estimate(name) for name in self.metrics}
        return {name: e.interval for name, e in estimates.items() if e.interval}

    def estimate(self, name: str) -> Estimate:
        if name not in self._estimates:
            if metric(name).kind not in self.kinds:
                raise ValueError(
                    f"{self!r} has no {name}, only: {', '.join(names_of(*self.kinds))}"
                )
            self._estimates[name] = self._estimate(metric(name))
        self._note()
        return self._estimates[name]

    def settle(self, limits: Mapping[str, float]) -> tuple["Measurement", Mapping[str, float]]:
        """The least of this measurement that decides a verdict, and the limits that it decides."""
        return self, limits

    def evidence(self, failed: Mapping[str, float]) -> str:  # noqa: ARG002
        """What helps to understand why these limits failed."""
        return ""

    def record(self) -> MeasurementRecord:
        estimates = {name: self.estimate(name) for name in [*self._recorded(), *self._estimates]}
        usual: dict[str, Any] = {"kind": self.kinds[0], "configured": self.quant.configured}
        return MeasurementRecord(
            corpus=self.corpus,
            sampled=self.sampled,
            metrics={name: e.value for name, e in estimates.items()},
            intervals={name: e.interval for name, e in estimates.items() if e.interval},
            **(usual | self._description()),
        )

    def rows(self) -> np.ndarray | None:
        """Its raw values, if those of several corpora can be joined and given to `pool`."""
        return None

    @classmethod
    def pool(cls, rows: np.ndarray) -> dict[str, float]:
        raise NotImplementedError

    @property
    def _names(self) -> tuple[str, str]:
        """The baseline's and the quant's, for a message."""
        return printable(self.quant.baseline.name), printable(self.quant.name)

    def _require_comparable(self, *, decoder: bool = True) -> None:
        """Both models are given the baseline's tokens."""
        if decoder:
            self.quant.require_decoder()
        Integrity(self.quant).require_same_vocabulary()

    def _note(self) -> None:
        if self.runtime.journal:
            self.runtime.journal.measurements[self] = self.quant.name

    def _recorded(self) -> list[str]:
        """The metrics that a report shows even if nobody asked for them."""
        return names_of(*self.kinds)

    @abstractmethod
    def _estimate(self, wanted: Metric) -> Estimate: ...

    @abstractmethod
    def _description(self) -> dict[str, Any]:
        """The other fields of its record: `settings`, `tokens` and `details`."""
