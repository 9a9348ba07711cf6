"""Every kind of measurement. A new one takes a class, rows in the metric table and a line here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pytest_quantcheck.project.calibration import CalibrationData
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.comparison import Comparison
from pytest_quantcheck.results.embeddings import Embeddings
from pytest_quantcheck.results.generation import Generation
from pytest_quantcheck.results.latency import Latency
from pytest_quantcheck.results.measurement import Measurement
from pytest_quantcheck.results.memory import Memory
from pytest_quantcheck.results.recall import Recall
from pytest_quantcheck.results.size import Size


@dataclass(frozen=True)
class Kind:
    check: str  # The name of its built-in test.
    measurement: type[Measurement]
    per_corpus: bool = False


KINDS = {
    "comparison": Kind("quality", Comparison, per_corpus=True),
    "embeddings": Kind("embeddings", Embeddings, per_corpus=True),
    "recall": Kind("recall", Recall),
    "generation": Kind("generation", Generation),
    "size": Kind("size", Size),
    "memory": Kind("memory", Memory),
    "prefill": Kind("prefill", Latency),
    "decode": Kind("decode", Latency),
}


def measurements_of(
    kind: str, quant: Quant, corpora: Mapping[str, CalibrationData]
) -> list[Measurement]:
    """One per corpus, or just one. Nothing is measured yet."""
    make: Callable[..., Measurement] = KINDS[kind].measurement
    return (
        [make(quant, data) for data in corpora.values()]
        if KINDS[kind].per_corpus
        else [make(quant)]
    )
