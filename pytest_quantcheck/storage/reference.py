"""A baseline's distributions, chunk by chunk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pytest_quantcheck.common.errors import StorageError
from pytest_quantcheck.engine.model import BLOCK_ROWS
from pytest_quantcheck.inputs.chunks import Chunk, distinct
from pytest_quantcheck.storage.segments import Entry, Segments


def block_keys(chunk: Chunk) -> list[str]:
    """A chunk is kept in the engine's blocks, so that a long one is never in memory whole."""
    return [f"{chunk.key}-{block}" for block in range(-(-len(chunk.positions) // BLOCK_ROWS))]


def in_blocks(values: np.ndarray) -> list[np.ndarray]:
    return [values[start : start + BLOCK_ROWS] for start in range(0, len(values), BLOCK_ROWS)]


@dataclass(frozen=True)
class Reference:
    key: str  # Names the distributions: comparisons are cached under it.
    segments: Segments

    def missing(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        self.segments.refresh()
        return [
            c for c in distinct(chunks) if not all(key in self.segments for key in block_keys(c))
        ]

    def blocks(self, chunk: Chunk) -> Iterator[np.ndarray]:
        return (self.segments[key] for key in block_keys(chunk))


class ExportedSegments(Segments):
    """The rows of an exported reference. The file is the user's, so damage never deletes it."""

    def __init__(self, file: Path, entries: Mapping[str, Entry]) -> None:
        super().__init__(file, {})
        self._entries = dict(entries)

    def __getitem__(self, key: str) -> np.ndarray:
        rows = self._entries[key].read(key)
        if rows is None:
            raise StorageError(
                f"{self.folder} is damaged: its rows fail their checksum. Copy or export it again."
            )
        return rows

    def refresh(self) -> None:
        pass

    def drop_damaged(self) -> list[Path]:
        return []
