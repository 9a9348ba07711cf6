"""What a deployment of one quant takes: what `memory` gives."""

from functools import cached_property
from typing import Any

from pytest_quantcheck.common.errors import SettingsError
from pytest_quantcheck.common.metrics import Metric
from pytest_quantcheck.common.text import size
from pytest_quantcheck.measurements.memory import MemoryUse, measure_memory
from pytest_quantcheck.measurements.statistics import Estimate
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.measurement import Measurement

_PART_NAMES = {"weights": "weights", "kv_cache": "KV cache", "compute": "compute"}


class Memory(Measurement):
    kinds = ("memory",)

    def __init__(self, quant: Quant) -> None:
        super().__init__(quant)
        if not quant.engine.context:
            raise SettingsError(
                f"The memory of {quant.name} depends on its context, which is not set. "
                "Set `context` under [engine], or in the test's quant marker."
            )
        self.context = quant.engine.context

    @property
    def peak(self) -> int:
        """Bytes of main memory, for a fresh process that loads the model and fills the context."""
        return self._use.peak

    @property
    def parts(self) -> dict[str, int]:
        """The peak, as `weights`, `kv_cache` and `compute`."""
        return self._use.host

    @property
    def gpu(self) -> int:
        return sum(self._use.gpu.values())

    @property
    def gpu_parts(self) -> dict[str, int]:
        return self._use.gpu

    def evidence(self, failed: object) -> str:  # noqa: ARG002
        places = {"Main memory": self.parts} | ({"GPU": self.gpu_parts} if self.gpu else {})
        return "\n".join(
            f"{place} at a context of {self.context:,} tokens: "
            + ", ".join(f"{_PART_NAMES[part]} {size(count)}" for part, count in parts.items())
            for place, parts in places.items()
        )

    @cached_property
    def _use(self) -> MemoryUse:
        runtime, runnable = self.runtime, self.quant.runnable(alone=True)
        doing = f"Filling a context of {self.context:,} tokens in {self.quant.name}"
        use = runtime.cache.remember(
            runtime.cache.folder("memory", self.quant.key, self.context, runnable.options.threads),
            MemoryUse,
            lambda: runtime.run_alone(measure_memory, runnable, self.context, doing=doing),
        )
        self._note()
        return use

    def _estimate(self, wanted: Metric) -> Estimate:
        return Estimate(self.peak if wanted.name == "peak_memory" else self.gpu)

    def _description(self) -> dict[str, Any]:
        return {
            "settings": self.quant.engine.model_dump(exclude={"threads"}),
            "details": {"parts": self.parts, "gpu_parts": self.gpu_parts},
        }
