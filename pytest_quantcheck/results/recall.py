"""How much of a long list one quant can repeat: what `recall` gives."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from tabulate import tabulate

from pytest_quantcheck.common.files import digest
from pytest_quantcheck.common.metrics import Metric
from pytest_quantcheck.inputs.chunks import Chunk, scored_tokens
from pytest_quantcheck.measurements.recall import WordList, make_lists, repeat_lists
from pytest_quantcheck.measurements.statistics import Estimate
from pytest_quantcheck.project.model import Model
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.measurement import Measurement

_USUAL_CONTEXT = 2048


@dataclass(frozen=True)
class RecallAtLength:
    words: int
    recall: float
    baseline_recall: float
    tokens: int  # Scored, in all lists of this length.
    context: int  # Tokens in the longest of them, with its repetition.

    @property
    def drop(self) -> float:
        return self.baseline_recall - self.recall


class Recall(Measurement):
    """`recall` and `recall_drop` are those of the worst length, so no collapse is averaged away."""

    kinds = ("recall",)

    def __init__(self, quant: Quant) -> None:
        super().__init__(quant)
        self.settings = quant.settings.recall

    @cached_property
    def curve(self) -> list[RecallAtLength]:
        """Shortest first."""
        self._require_comparable()
        expected, found = self._hits(self.quant.baseline), self._hits(self.quant)
        curve = []
        for words in dict.fromkeys(one.words for one in self._lists):
            own = [i for i, one in enumerate(self._lists) if one.words == words]
            hits, baseline_hits = (np.concatenate([h[i] for i in own]) for h in (found, expected))
            longest = max(len(self._chunks[i]) for i in own)
            shares = float(hits.mean()), float(baseline_hits.mean())
            curve.append(RecallAtLength(words, *shares, len(hits), longest))
        self._note()
        return curve

    @property
    def protocol(self) -> dict[str, object]:
        return {"text": digest([chunk.key for chunk in self._chunks])[:12]}

    def evidence(self, failed: Mapping[str, float]) -> str:  # noqa: ARG002
        table: str = tabulate(
            [(at.words, at.context, at.baseline_recall, at.recall, at.drop) for at in self.curve],
            ["Words", "Context", *self._names, "Drop"],
            floatfmt=".1%",
            intfmt=",",
        )
        return table

    @cached_property
    def _lists(self) -> list[WordList]:
        baseline, settings = self.quant.baseline, self.settings
        trained = baseline.trained_context
        context = self.quant.engine.context or (
            trained if settings.words else min(trained, _USUAL_CONTEXT)
        )
        return baseline.prepare("recall", list[WordList], make_lists, settings, context)

    @cached_property
    def _chunks(self) -> list[Chunk]:
        return [one.chunk for one in self._lists]

    def _hits(self, model: Model) -> list[np.ndarray]:
        # Some models choose their RoPE scaling by the size of the context.
        context = self.quant.engine.context or max(map(len, self._chunks))
        doing = f"Recall of {model.name}, up to {self._lists[-1].words:,} words"
        return model.outputs("recall", repeat_lists, self._chunks, context, doing=doing)

    def _estimate(self, wanted: Metric) -> Estimate:
        if wanted.name == "recall_drop":
            return Estimate(max(at.drop for at in self.curve))
        recalls = [at.recall for at in self.curve]
        return Estimate(min(recalls) if wanted.name == "recall" else fmean(recalls))

    def _description(self) -> dict[str, Any]:
        return {
            "settings": self.protocol
            | self.settings.model_dump()
            | self.quant.engine.model_dump(exclude={"threads"}),
            "tokens": scored_tokens(self._chunks),
            "details": {"curve": list(map(asdict, self.curve))},
        }
