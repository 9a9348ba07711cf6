"""What was measured and judged, kept until a report takes it."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from pytest_quantcheck.common.record import Check, MeasurementRecord


class Recordable(Protocol):
    def record(self) -> MeasurementRecord: ...

    def rows(self) -> np.ndarray | None: ...


@dataclass
class Journal:
    """Entries go by quant name. None stands for the baseline."""

    measurements: dict[Recordable, str] = field(default_factory=dict)
    checks: list[tuple[str | None, Check]] = field(default_factory=list)
