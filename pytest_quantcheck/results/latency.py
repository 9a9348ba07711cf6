"""How fast one quant runs: what `latency` gives. Timings are never cached."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pytest_quantcheck.common.metrics import Metric, metric, names_of
from pytest_quantcheck.isolation import machine
from pytest_quantcheck.measurements.latency import Round, time_rounds
from pytest_quantcheck.measurements.statistics import Estimate
from pytest_quantcheck.project.model import Model
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.measurement import Measurement

_TURNS = 3


def phase_seconds(rounds: Sequence[Round], phase: str) -> list[float]:
    return [r.prefill if phase == "prefill" else sum(r.decode) for r in rounds]


class Latency(Measurement):
    kinds = ("prefill", "decode")

    def __init__(self, quant: Quant) -> None:
        super().__init__(quant)
        self.settings = quant.settings.latency

    @cached_property
    def rounds(self) -> list[Round]:
        """The raw timings."""
        if "_side_by_side" in vars(self):
            return self._side_by_side[0]
        rounds = self._time([self.quant], turns=1)[0]
        self._note()
        return rounds

    @property
    def is_measured(self) -> bool:
        return not vars(self).keys().isdisjoint({"rounds", "_side_by_side"})

    @property
    def prefill_rate(self) -> float:
        return self.estimate("prefill_rate").value

    @property
    def decode_rate(self) -> float:
        return self.estimate("decode_rate").value

    @property
    def time_to_first_token(self) -> float:
        return self.estimate("time_to_first_token").value

    def settle(self, limits: Mapping[str, float]) -> tuple[Measurement, Mapping[str, float]]:
        if any(name.endswith("_speedup") for name in limits):
            _ = self._side_by_side  # Its timings then serve the other limits too.
        return self, limits

    def evidence(self, failed: Mapping[str, float]) -> str:
        settings, lines = self.settings, []
        paired = any(name.endswith("_speedup") for name in failed)
        timings = self._side_by_side if paired else [self.rounds]
        for phase in sorted({metric(name).kind for name in failed}):
            for model, rounds in zip((self.quant, self.quant.baseline), timings, strict=False):
                rates = (self._tokens(phase) / seconds for seconds in phase_seconds(rounds, phase))
                lines.append(
                    f"{model.name} {phase}, tokens/s: {', '.join(f'{r:.1f}' for r in rates)}"
                )
        lines.append(
            f"Each round: a prompt of {settings.prompt_tokens:,} tokens, and "
            f"{settings.decode_tokens:,} generated, at a depth of {settings.depth:,}."
        )
        return "\n".join(lines)

    @cached_property
    def _side_by_side(self) -> list[list[Round]]:
        """The quant and the baseline take turns, so that a slow spell of the machine hits both."""
        return self._time([self.quant, self.quant.baseline], min(_TURNS, self.settings.rounds))

    def _time(self, models: Sequence[Model], turns: int) -> list[list[Round]]:
        runnables = [model.runnable(alone=True) for model in models]
        count = -(-self.settings.rounds // turns)
        timings: list[list[Round]] = [[] for _ in models]
        with machine.working(alone=True):
            for _ in range(turns):
                for model, runnable, rounds in zip(models, runnables, timings, strict=True):
                    rounds += self.runtime.call(
                        time_rounds, runnable, self.settings, count, doing=f"Timing {model.name}"
                    )
        return timings

    def _tokens(self, phase: str) -> int:
        return self.settings.prompt_tokens if phase == "prefill" else self.settings.decode_tokens

    def _estimate(self, wanted: Metric) -> Estimate:
        def typical(rounds: Sequence[Round]) -> float:
            return float(np.median(phase_seconds(rounds, wanted.kind)))

        if wanted.name.endswith("_speedup"):
            own, baseline = self._side_by_side
            return Estimate(typical(baseline) / typical(own))
        if wanted.name.endswith("_rate"):
            return Estimate(self._tokens(wanted.kind) / typical(self.rounds))
        if wanted.name == "time_to_first_token":
            return Estimate(typical(self.rounds))
        percentile = float(wanted.name.removeprefix("token_latency_p"))
        return Estimate(float(np.percentile([r.decode for r in self.rounds], percentile)))

    def _recorded(self) -> list[str]:
        paired = "_side_by_side" in vars(self)
        return [name for name in names_of(*self.kinds) if paired or not name.endswith("_speedup")]

    def _description(self) -> dict[str, Any]:
        options = self.quant.runnable(alone=True).options
        return {
            "kind": "latency",
            "settings": options.model_dump() | self.settings.model_dump(),
            "details": {
                f"{phase}_seconds": phase_seconds(self.rounds, phase) for phase in self.kinds
            },
        }
