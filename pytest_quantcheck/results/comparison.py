"""One quant against the baseline on one corpus: what `comparison` gives."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np

from pytest_quantcheck.common.metrics import Metric, metric, names_of
from pytest_quantcheck.common.text import counted, printable
from pytest_quantcheck.inputs.chunks import Chunk, distinct, scored_tokens
from pytest_quantcheck.measurements import early_stopping, passages
from pytest_quantcheck.measurements.divergence import joined
from pytest_quantcheck.measurements.scoring import compare_with_reference
from pytest_quantcheck.measurements.statistics import Estimate, Estimator, delta_p, margins_by_unit
from pytest_quantcheck.project.calibration import CalibrationData
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.integrity import Integrity
from pytest_quantcheck.results.measurement import Measurement

_SHOWN_CHARACTERS = 70


class Comparison(Measurement):
    """Per-token arrays are flat: chunk i has the tokens from `offsets[i]` to `offsets[i + 1]`."""

    kinds = ("comparison",)

    def __init__(
        self, quant: Quant, data: CalibrationData, sample: Sequence[int] | None = None
    ) -> None:
        super().__init__(quant)
        self.data, self.corpus, self.sampled = data, data.name, sample is not None
        self._sample = sample

    @cached_property
    def _numbers(self) -> Sequence[int]:
        return range(len(self.data.chunks)) if self._sample is None else sorted(self._sample)

    @cached_property
    def chunks(self) -> list[Chunk]:
        return [self.data.chunks[number] for number in self._numbers]

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *(len(chunk.positions) for chunk in self.chunks)])

    @cached_property
    def documents(self) -> np.ndarray:
        """Each token's document."""
        return np.repeat([chunk.document for chunk in self.chunks], np.diff(self.offsets))

    @cached_property
    def scores(self) -> np.ndarray:
        """Every per-token value, as one structured array."""
        scores = joined(self._score(self.chunks))
        self._note()
        return scores

    @property
    def protocol(self) -> dict[str, object]:
        return self.data.protocol

    @property
    def tokens(self) -> int:
        return int(self.offsets[-1])

    @property
    def kld(self) -> np.ndarray:
        return self.scores["kld"]

    @property
    def top1_match(self) -> np.ndarray:
        return np.asarray(self.scores["top"] == self.scores["baseline_top"])

    @property
    def top5_match(self) -> np.ndarray:
        return self.scores["top5_match"]

    @property
    def delta_p(self) -> np.ndarray:
        """The change in the probability of the text's own next token."""
        return delta_p(self.scores)

    @property
    def loss(self) -> np.ndarray:
        return self.scores["loss"]

    @property
    def baseline_loss(self) -> np.ndarray:
        return self.scores["baseline_loss"]

    @property
    def baseline_perplexity(self) -> float:
        return float(np.exp(self.baseline_loss.mean(dtype=np.float64)))

    def worst_tokens(self, count: int = 5) -> list[passages.WorstToken]:
        numbered = list(zip(self._numbers, self.chunks, strict=True))
        pieces = self.quant.baseline.source.vocabulary.pieces
        return passages.worst_tokens(numbered, self.scores, pieces, count)

    def settle(self, limits: Mapping[str, float]) -> tuple[Measurement, Mapping[str, float]]:
        settings = self.quant.settings
        if not settings.early_stop:
            return self, limits
        chunks = self.data.chunks
        order, tokens = early_stopping.chunk_order(len(chunks)).tolist(), scored_tokens(chunks)
        for size in early_stopping.looks(len(chunks)):
            sample = self._score([chunks[number] for number in order[:size]])
            decided = early_stopping.decide(
                sample, len(chunks), tokens, limits, settings.confidence
            )
            if decided:
                view = Comparison(self.quant, self.data, order[:size])
                return view, {name: limits[name] for name in decided}
        return self, limits

    def evidence(self, failed: Mapping[str, float]) -> str:
        quant, lines = self.quant, []
        for name, limit in failed.items():
            if metric(name).percentile is not None or name == "kld_max":
                over = self.kld > limit
                lines.append(
                    f"{counted(over.sum(), 'token')} ({over.mean():.1%}) are over {limit:g}."
                )
        legend = ", with the text's own next token in [[ ]]" * quant.settings.quote_corpus
        lines.append(f"The worst of {self.tokens:,} tokens{legend}:")
        for worst in self.worst_tokens():
            lines.append(f"  KLD {worst.kld:.3g} in chunk {worst.chunk}, position {worst.position}")
            if quant.settings.quote_corpus:
                lines += [
                    f"    ...{printable(f'{worst.before[-_SHOWN_CHARACTERS:]}[[{worst.token}]]')}",
                    f"    {quant.baseline.name} predicted {worst.baseline_token!r} "
                    f"({worst.baseline_probability:.0%}), {quant.name} {worst.quant_token!r} "
                    f"({worst.quant_probability:.0%})"
                    + ", so they differ on less likely tokens"
                    * worst.agrees,
                ]
        return "\n".join([*lines, Integrity(quant).tensor_ranking()]).strip()

    def rows(self) -> np.ndarray:
        return self.scores

    @classmethod
    def pool(cls, rows: np.ndarray) -> dict[str, float]:
        estimator = Estimator(rows)
        return {name: estimator(metric(name)).value for name in names_of(*cls.kinds)}

    def _score(self, chunks: Sequence[Chunk]) -> list[np.ndarray]:
        quant, runtime, data = self.quant, self.runtime, self.data
        reference = quant.baseline.reference(data.chunk_tokens)
        results = runtime.cache.segments(
            "comparison", reference.key, quant.key, model=quant.source.label
        )
        self._require_comparable()

        def fill(missing: set[str]) -> None:
            task = data.task.only(distinct(c for c in chunks if c.key in missing))
            runtime.run_model(
                compare_with_reference,
                *(quant.runnable(), task, quant.baseline.complete_reference(task), results),
                doing=f"Scoring {self.subject} ({counted(len(task.chunks), 'chunk')})",
            )

        return runtime.gather(results, [chunk.key for chunk in chunks], fill, data.chunks[0].key)

    @cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self.scores, margins_by_unit(self.documents))

    def _estimate(self, wanted: Metric) -> Estimate:
        return self._estimator(wanted)

    def _description(self) -> dict[str, Any]:
        positions = np.concatenate([chunk.positions for chunk in self.chunks]) + 1
        quoted = self.worst_tokens() if self.quant.settings.quote_corpus else []
        return {
            "configured": self.quant.configured and self.data.configured,
            "settings": self.protocol | self.quant.engine.affecting_logits(),
            "tokens": self.tokens,
            "details": {
                "scored_chunks": len(self.chunks),
                "reference_precision": self.quant.baseline.precision,
                "baseline_perplexity": self.baseline_perplexity,
                **passages.breakdowns(self.scores, positions, self._estimator),
                "worst_tokens": list(map(asdict, quoted)),
            },
        }
