"""A corpus as the baseline tokenizes it: what `calibration_data` gives."""

from dataclasses import dataclass
from functools import cached_property

from pytest_quantcheck.common.files import digest
from pytest_quantcheck.inputs.chunks import Chunk
from pytest_quantcheck.inputs.corpus import Corpus
from pytest_quantcheck.measurements.scoring import Task
from pytest_quantcheck.project.baseline import Baseline


@dataclass(frozen=True, eq=False, repr=False)
class CalibrationData:
    baseline: Baseline
    corpus: Corpus
    chunk_tokens: int
    most_chunks: int | None
    configured: bool = True  # False where a marker overrode the settings.

    def __repr__(self) -> str:
        return f"<CalibrationData {self.name}>"

    @property
    def name(self) -> str:
        return self.corpus.name

    @property
    def text(self) -> str:
        return self.corpus.text

    @cached_property
    def chunks(self) -> list[Chunk]:
        return self.baseline.chunks(self.corpus, self.chunk_tokens)[: self.most_chunks]

    @cached_property
    def task(self) -> Task:
        numbers = {chunk.key: number for number, chunk in reversed(list(enumerate(self.chunks)))}
        return Task(self.name, self.chunk_tokens, self.chunks, numbers)

    @cached_property
    def protocol(self) -> dict[str, object]:
        """Results can be set side by side only where this is the same."""
        return {
            "text": digest([chunk.key for chunk in self.chunks])[:12],
            "chunk_tokens": self.chunk_tokens,
            "chunks": len(self.chunks),
        }
