"""Running a model over chunks: to make a reference, or to compare with one."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from pytest_quantcheck.common import progress
from pytest_quantcheck.common.errors import ModelError
from pytest_quantcheck.engine.model import LoadedModel
from pytest_quantcheck.engine.options import EngineOptions
from pytest_quantcheck.inputs.chunks import Chunk
from pytest_quantcheck.inputs.model_file import ModelFile
from pytest_quantcheck.measurements.divergence import compare
from pytest_quantcheck.storage import sketch
from pytest_quantcheck.storage.reference import Reference, block_keys, in_blocks
from pytest_quantcheck.storage.segments import Segments

Logits = Callable[[Chunk], Iterator[np.ndarray]]

_FEWEST_ROWS = 16  # For a thread to be worth its start.


@dataclass(frozen=True)
class Runnable:
    """A model and how to run it, in a form that can be sent to a child process."""

    file: ModelFile
    options: EngineOptions

    def load(self, *, vocab_only: bool = False, mmap: bool = True) -> LoadedModel:
        self.file.require_unchanged()
        return LoadedModel(self.file.path, self.options, vocab_only=vocab_only, mmap=mmap)

    @contextmanager
    def logits(self, window: int) -> Iterator[Logits]:
        """Yield a function from a chunk to the logits of its scored positions, in blocks."""
        with self.load() as model, model.decoder(window) as decoder:
            yield lambda chunk: decoder.blocks(chunk.tokens, chunk.scored)


@dataclass(frozen=True)
class Task:
    """Some chunks of a corpus."""

    corpus: str
    window: int
    chunks: Sequence[Chunk]
    numbers: dict[str, int]  # Each chunk's place in the corpus, by key, for messages.

    def only(self, chunks: Sequence[Chunk]) -> "Task":
        return replace(self, chunks=chunks)

    def require_finite(self, model: Runnable, chunk: Chunk, block: int, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            position = in_blocks(chunk.positions)[block][np.isfinite(values).argmin()]
            raise ModelError(
                f"{model.file.path} gives NaN or infinite logits on the corpus {self.corpus}, "
                f"first in chunk {self.numbers[chunk.key]} at position {position}."
            )


def build_reference(baseline: Runnable, task: Task, reference: Reference, precision: str) -> None:
    with (
        baseline.logits(task.window) as logits_of,
        _row_threads(baseline.options) as by_rows,
        reference.segments.writer(baseline.file.require_unchanged) as add,
    ):
        for chunk in progress.track(task.chunks, len):
            offsets = np.random.default_rng(int(chunk.key, 16)).random(len(chunk.positions))
            blocks = zip(
                logits_of(chunk), in_blocks(chunk.targets), in_blocks(offsets), strict=True
            )
            for number, (logits, targets, block_offsets) in enumerate(blocks):
                task.require_finite(baseline, chunk, number, by_rows(_row_maxima, logits))
                if precision == "full":
                    rows = by_rows(sketch.dense, logits, targets)
                else:
                    rows = by_rows(sketch.sketch, logits, targets, block_offsets)
                add(block_keys(chunk)[number], rows)


def _row_maxima(logits: np.ndarray) -> np.ndarray:
    maxima: np.ndarray = logits.max(axis=1)
    return maxima


def compare_with_reference(
    quant: Runnable, task: Task, reference: Reference, results: Segments
) -> None:
    with (
        quant.logits(task.window) as logits_of,
        _row_threads(quant.options) as by_rows,
        results.writer(quant.file.require_unchanged) as add,
    ):
        for chunk in progress.track(task.chunks, len):
            scores = []
            blocks = zip(
                reference.blocks(chunk), logits_of(chunk), in_blocks(chunk.targets), strict=True
            )
            for number, (rows, logits, targets) in enumerate(blocks):
                scores.append(compare(rows, logits, targets, by_rows))
                task.require_finite(quant, chunk, number, scores[-1]["confidence"])
            add(chunk.key, np.concatenate(scores))


@contextmanager
def _row_threads(options: EngineOptions) -> Iterator[Callable[..., np.ndarray]]:
    """Yield a function that shares the rows of arrays out among threads, and joins the results."""
    threads = options.threads or 1

    def by_rows(work: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        parts = max(1, min(threads, len(arrays[0]) // _FEWEST_ROWS))
        quiet_work = np.errstate(all="ignore")(work)
        return np.concatenate(
            list(pool.map(quiet_work, *(np.array_split(a, parts) for a in arrays)))
        )

    with ThreadPoolExecutor(threads) as pool:
        yield by_rows
