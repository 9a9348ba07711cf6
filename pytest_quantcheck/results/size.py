"""A quant's size, and the types that it really holds."""

from typing import Any

from pytest_quantcheck.common.metrics import Metric
from pytest_quantcheck.common.text import shares
from pytest_quantcheck.inputs.model_file import bits_per_weight, tensor_types
from pytest_quantcheck.measurements.statistics import Estimate
from pytest_quantcheck.results.measurement import Measurement


class Size(Measurement):
    kinds = ("size",)

    def evidence(self, failed: object) -> str:  # noqa: ARG002
        return f"Its weights are {shares(tensor_types(self.quant.source.header))}."

    def _estimate(self, wanted: Metric) -> Estimate:
        source = self.quant.source
        return Estimate(
            source.size if wanted.name == "file_size" else bits_per_weight(source.header)
        )

    def _description(self) -> dict[str, Any]:
        source = self.quant.source
        details = {"sha256": source.sha256, "tensor_types": tensor_types(source.header)}
        return {"configured": True, "details": details}
