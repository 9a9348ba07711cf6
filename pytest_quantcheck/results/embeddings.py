"""One quant's vectors against the baseline's on one corpus: what `embeddings` gives."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pytest_quantcheck.common.errors import ModelError
from pytest_quantcheck.common.files import digest
from pytest_quantcheck.common.metrics import Metric, names_of
from pytest_quantcheck.common.text import counted, quoted
from pytest_quantcheck.inputs.chunks import Chunk
from pytest_quantcheck.measurements import embeddings
from pytest_quantcheck.measurements.embeddings import Passage
from pytest_quantcheck.measurements.statistics import Estimate, margins_by_unit
from pytest_quantcheck.project.calibration import CalibrationData
from pytest_quantcheck.project.model import Model
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.integrity import Integrity
from pytest_quantcheck.results.measurement import Measurement

_SCORES = np.dtype([("cosine", "<f8"), ("overlap", "<f8")])
_PROBES = 64


class Passages:
    """A corpus as the baseline's tokenizer cuts it for embedding."""

    def __init__(self, data: CalibrationData) -> None:
        self.data = data
        self.window = min(data.chunk_tokens, data.baseline.trained_context)
        self.all = data.baseline.prepare(
            "embeddings",
            list[Passage],
            *(embeddings.make_passages, data.corpus, self.window, data.most_chunks),
        )
        self.chunks = [passage.chunk for passage in self.all]

    def embed(self, model: Model, pooling: str, chunks: Sequence[Chunk] = ()) -> np.ndarray:
        """A row for each of `chunks`, or of the passages."""
        doing = f"Embedding {self.data.name} with {model.name}"
        arguments = (chunks or self.chunks, self.window, pooling)
        return np.stack(
            model.outputs("embeddings", embeddings.embed_chunks, *arguments, doing=doing)
        )

    def baseline_recognition(self) -> float:
        """How often a passage without its first quarter is nearer to itself than to another.

        Chance gives a half, and vectors that are all the same give no more.
        """
        baseline, probes = self.data.baseline, self.chunks[:: -(-len(self.chunks) // _PROBES)]
        tails = [np.delete(c.tokens, np.s_[1 : 1 + len(c) // 4]) for c in probes]
        shortened = [Chunk(tokens, np.zeros(len(tokens), bool), 0) for tokens in tails]
        vectors = self.embed(baseline, baseline.pooling(), [*shortened, *probes])
        similarities = vectors[: len(probes)] @ vectors[len(probes) :].T
        nearer = similarities < similarities.diagonal()[:, None]
        return float(nearer.sum() / (len(probes) * (len(probes) - 1)))


class Embeddings(Measurement):
    """Arrays have a row per passage."""

    kinds = ("embeddings",)

    def __init__(self, quant: Quant, data: CalibrationData) -> None:
        super().__init__(quant)
        self.data, self.corpus, self.settings = data, data.name, quant.settings.embeddings

    @property
    def texts(self) -> list[str]:
        return [passage.text for passage in self._passages.all]

    @cached_property
    def vectors(self) -> np.ndarray:
        self._require_comparable(decoder=False)
        return self._embed(self.quant)

    @cached_property
    def baseline_vectors(self) -> np.ndarray:
        return self._embed(self.quant.baseline)

    @property
    def cosine(self) -> np.ndarray:
        return self._scores["cosine"]

    @property
    def protocol(self) -> dict[str, object]:
        chunks = self._passages.chunks
        pooling, neighbors = self.quant.baseline.pooling(self.settings), self._neighbors
        return {
            "text": digest([chunk.key for chunk in chunks], pooling, neighbors)[:12],
            "chunk_tokens": self.data.chunk_tokens,
            "passages": len(chunks),
            "pooling": pooling,
            "neighbors": neighbors,
        }

    def evidence(self, failed: Mapping[str, float]) -> str:  # noqa: ARG002
        lines = [f"The furthest from the baseline's, of {counted(len(self.cosine), 'passage')}:"]
        lines += [
            f"  cosine {worst['cosine']:.5f} in passage {worst['passage']}"
            + (f": {quoted(worst['text'])}" if "text" in worst else "")
            for worst in self._worst()
        ]
        return "\n".join([*lines, Integrity(self.quant).tensor_ranking()])

    def rows(self) -> np.ndarray:
        return self._scores

    @classmethod
    def pool(cls, rows: np.ndarray) -> dict[str, float]:
        values = rows["cosine"].mean(), rows["cosine"].min(), np.nanmean(rows["overlap"])
        return dict(zip(names_of(*cls.kinds), map(float, values), strict=True))

    @cached_property
    def _passages(self) -> Passages:
        return Passages(self.data)

    @property
    def _neighbors(self) -> int:
        return embeddings.neighbor_count(len(self._passages.all), self.settings.neighbors)

    def _embed(self, model: Model) -> np.ndarray:
        return self._passages.embed(model, model.pooling(self.settings))

    @cached_property
    def _scores(self) -> np.ndarray:
        found, expected = self.vectors, self.baseline_vectors
        if found.shape != expected.shape:
            raise ModelError(
                f"{self.quant.source.label} gives vectors of {found.shape[1]:,} numbers, and the "
                f"baseline of {expected.shape[1]:,}, so they cannot be compared."
            )
        scores = np.zeros(len(found), _SCORES)
        scores["cosine"] = embeddings.cosines(expected, found)
        scores["overlap"] = embeddings.neighbor_overlaps(expected, found, self._neighbors)
        scores.flags.writeable = False
        self._note()
        return scores

    def _worst(self, count: int = 5) -> list[dict[str, Any]]:
        texts = self.texts if self.quant.settings.quote_corpus else None
        return [
            {"passage": i, "cosine": float(self.cosine[i])} | ({"text": texts[i]} if texts else {})
            for i in np.argsort(self.cosine, kind="stable")[:count].tolist()
        ]

    def _estimate(self, wanted: Metric) -> Estimate:
        value = self.pool(self._scores)[wanted.name]
        margins = margins_by_unit(np.array([passage.document for passage in self._passages.all]))
        if wanted.name != "cosine_mean" or not margins:
            return Estimate(value)
        below, above = margins(self.cosine)
        return Estimate(value, (max(value - below, -1), min(value + above, 1)))

    def _description(self) -> dict[str, Any]:
        parts = Counter(passage.document for passage in self._passages.all)
        return {
            "configured": self.quant.configured and self.data.configured,
            "settings": self.protocol | self.quant.engine.affecting_logits(),
            "tokens": sum(map(len, self._passages.chunks)),
            "details": {
                "dimensions": self.vectors.shape[1],
                "split_texts": sum(count > 1 for count in parts.values()),
                "worst_passages": self._worst(),
            },
        }
