"""The `details` of a measurement, in the shapes that the HTML page draws."""

from pydantic import Field

from pytest_quantcheck.common.errors import StorageError
from pytest_quantcheck.common.record import MeasurementRecord, Record
from pytest_quantcheck.common.validation import validate

_DRAWN_KINDS = ("comparison", "memory", "recall")


class Bin(Record):
    start: float = Field(alias="from")
    to: float
    kld_mean: float


class Passage(Record):
    kld: float
    chunk: int
    position: int
    baseline_token: str
    baseline_probability: float
    quant_token: str
    quant_probability: float
    passage: list[tuple[str, float | None]]
    focus: int


class RecallPoint(Record):
    words: float
    recall: float
    baseline_recall: float | None = None


class Details(Record):
    kld_percentiles: list[tuple[float, float]] = []
    by_position: list[Bin] = []
    by_confidence: list[Bin] = []
    worst_tokens: list[Passage] = []
    parts: dict[str, float] = {}
    gpu_parts: dict[str, float] = {}
    curve: list[RecallPoint] = []


def details_of(measured: MeasurementRecord, source: object = "The report") -> Details:
    """Another kind of measurement may use the same keys for other things."""
    given = measured.details if measured.kind in _DRAWN_KINDS else {}
    return validate(Details, given, f"{source} has malformed {measured.kind} details", StorageError)
