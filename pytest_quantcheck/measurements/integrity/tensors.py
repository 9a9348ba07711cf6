"""Each tensor, against the baseline's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pytest_quantcheck.common.text import counted
from pytest_quantcheck.engine.header import Header, Tensor
from pytest_quantcheck.measurements.integrity.finding import Finding
from pytest_quantcheck.measurements.integrity.tensor_summary import TensorSummary, unpadded_shape

_TIED = {"output.weight": "token_embd.weight"}
_NEGLIGIBLE = 5e-5  # Weights this small underflow a block's 16-bit scale in a healthy quant.


@dataclass(frozen=True)
class Weights:
    header: Header
    summaries: Mapping[str, TensorSummary]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.header.tensors}

    def serving_as(self, name: str) -> Tensor | None:
        """A model with tied embeddings uses them as its output layer."""
        return self.tensors.get(name) or self.tensors.get(_TIED.get(name, name))


@dataclass(frozen=True)
class TensorError:
    name: str
    type: str
    expert: int | None
    error: float  # RMS, relative to the baseline's weights.
    expected: float
    zeroed: bool

    def __str__(self) -> str:
        where = self.name if self.expert is None else f"{self.name} (expert {self.expert})"
        if self.zeroed:
            return f"{where} is all zeros"
        return (
            f"{where} is {self.error:.1%} off the baseline's, "
            f"where {self.type} gives about {self.expected:.1%}"
        )


def expected_error(tensor: Tensor) -> float:
    """Each bit halves the error. This is within a third for each type from Q3_K to Q8_0."""
    return float(max(2.2 * 2 ** -(8 * tensor.size / max(tensor.weights, 1)), 0.002))


def tensor_errors(baseline: Weights, quant: Weights) -> list[TensorError]:
    """The comparable tensors, those furthest from what their type should give first."""
    errors = []
    for name in baseline.tensors | quant.tensors:
        original, tensor = baseline.serving_as(name), quant.serving_as(name)
        if not (original and tensor):
            continue
        shape = unpadded_shape(original, baseline.header)
        if shape != unpadded_shape(tensor, quant.header):
            continue
        expected, found = (
            baseline.summaries[original.name].folds,
            quant.summaries[tensor.name].folds,
        )
        floor = _NEGLIGIBLE * math.sqrt(max(math.prod(shape) / len(expected), 1))
        distances = np.linalg.norm(found - expected, axis=1)
        relative = distances / np.maximum(np.linalg.norm(expected, axis=1), floor)
        relative[(distances < floor) & (relative > 0.02)] = 0
        worst = int(relative.argmax())
        errors.append(
            TensorError(
                name=name,
                type=tensor.type,
                expert=worst if len(expected) > 1 else None,
                error=float(relative[worst]),
                expected=math.hypot(expected_error(tensor), expected_error(original)),
                zeroed=bool(relative[worst]) and not found[worst].any(),
            )
        )
    return sorted(errors, key=lambda found: -found.error / found.expected)


def non_finite_tensors(summaries: Mapping[str, TensorSummary]) -> Iterator[Finding]:
    for name, summary in summaries.items():
        if summary.non_finite:
            yield Finding(
                name, f"{name} has {counted(summary.non_finite, 'NaN or infinite weight')}."
            )


def compare_tensors(baseline: Weights, quant: Weights) -> Iterator[Finding]:
    yield from non_finite_tensors(quant.summaries)
    for name in baseline.tensors | quant.tensors:
        if problem := _mismatch(name, baseline, quant):
            yield Finding(name, f"{name} {problem}.")
    errors = tensor_errors(baseline, quant)
    # Quantization-aware training or scaling moves every tensor, and then KLD is the judge.
    usual = float(np.median([found.error for found in errors])) if errors else 0
    for found in errors:
        stands_out = found.error > 3 * max(found.expected, usual) + 0.02
        unrelated = found.error > max(0.9, 1.6 * found.expected)
        if found.name in _TIED and found.name not in quant.tensors and unrelated:
            yield Finding(found.name, f"{found.name} is missing, and the baseline's is not tied.")
        elif found.zeroed or stands_out or unrelated:
            yield Finding(found.name, f"{found}.")


def _mismatch(name: str, baseline: Weights, quant: Weights) -> str | None:
    original, tensor = baseline.serving_as(name), quant.serving_as(name)
    if not original:
        return "is a tensor that the baseline does not have"
    if not tensor:
        return "is missing"
    if unpadded_shape(original, baseline.header) != unpadded_shape(tensor, quant.header):
        return (
            f"has the shape {list(tensor.shape)}, where the baseline's has {list(original.shape)}"
        )
    if quant.summaries[tensor.name].masked != baseline.summaries[original.name].masked:
        return "has infinite weights that differ from the baseline's"
    return None
