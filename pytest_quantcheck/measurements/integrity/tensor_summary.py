"""One streaming pass over a model's weights, which leaves a few hundred numbers per tensor.

A tensor is folded: cut into rows, which are summed with fixed random factors. The distance between
two folds estimates that between the tensors, and one NaN anywhere spoils the fold.
"""

import base64
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from pytest_quantcheck.common import progress
from pytest_quantcheck.engine.header import Header, Tensor
from pytest_quantcheck.engine.weights import read_weights
from pytest_quantcheck.inputs.model_file import ModelFile

_PER_TOKEN = ("token_embd.weight", "output.weight", "output.bias")
_FOLD, _EXPERT_FOLD = 512, 128
_SMALLEST_EXPERT = 4096
_PERIOD = 65_521  # A prime, so that the factors line up with no tensor's rows.
_UNIFORM = np.random.RandomState(0).uniform(-0.5, 0.5, _PERIOD)  # This stream never changes.
_FACTORS = np.tile((_UNIFORM + 0.75 * np.sign(_UNIFORM)).astype(np.float32), 2)


@dataclass(frozen=True)
class TensorSummary:
    parts: int  # Each expert is folded by itself, so that one bad among hundreds stands out.
    encoded_folds: str
    non_finite: int
    masked: int  # Weights of -inf in the output layer, which rule tokens out.

    @property
    def folds(self) -> np.ndarray:
        values = np.frombuffer(base64.b64decode(self.encoded_folds), "<f4")
        return values.reshape(self.parts, -1).astype(np.float64)


def unpadded_shape(tensor: Tensor, header: Header) -> tuple[int, ...]:
    if tensor.name in _PER_TOKEN and tensor.shape[-1] == header.vocabulary_size:
        return (*tensor.shape[:-1], header.real_tokens)
    return tensor.shape


def summarize_tensors(file: ModelFile, header: Header, threads: int) -> dict[str, TensorSummary]:
    def summarize(tensor: Tensor) -> TensorSummary:
        with file.shards[tensor.shard].open("rb") as stream, np.errstate(all="ignore"):
            return _summarize(stream, tensor, int(np.prod(unpadded_shape(tensor, header))))

    with ThreadPoolExecutor(threads) as pool:
        tensors = progress.track(header.tensors, lambda tensor: tensor.size)
        summaries = pool.map(summarize, header.tensors)
        by_name = {tensor.name: summary for tensor, summary in zip(tensors, summaries, strict=True)}
    file.require_unchanged()
    return by_name


def _summarize(stream: BinaryIO, tensor: Tensor, unpadded: int) -> TensorSummary:
    stacked = len(tensor.shape) == 3 and tensor.shape[0] * tensor.shape[1] >= _SMALLEST_EXPERT
    parts = max(tensor.shape[2], 1) if stacked else 1
    length, width = unpadded // parts, _EXPERT_FOLD if parts > 1 else _FOLD
    ranges = [(part * length, (part + 1) * length) for part in range(parts)]
    ranges.append((unpadded, tensor.weights))  # Padding must be finite, and may hold anything.
    folds = np.zeros((len(ranges), width), "<f4")
    non_finite = masked = 0
    for fold, (start, stop) in zip(folds, ranges, strict=True):
        row = 0
        for slab in read_weights(stream, tensor, start, stop):
            rows = (np.pad(slab, (0, -len(slab) % width)) if len(slab) % width else slab).reshape(
                -1, width
            )
            factors = _FACTORS[row % _PERIOD :][: len(rows)]
            folded = np.einsum("i,ij->j", factors, rows)
            if not np.isfinite(folded).all():
                ruled_out = int(np.isneginf(rows).sum()) if tensor.name in _PER_TOKEN[1:] else 0
                masked += ruled_out if start < unpadded else 0
                non_finite += int((~np.isfinite(rows)).sum()) - ruled_out
                folded = np.einsum("i,ij->j", factors, np.where(np.isfinite(rows), rows, 0))
            fold += folded
            row += len(rows)
    encoded = base64.b64encode(np.nan_to_num(folds[:parts]).tobytes()).decode()
    return TensorSummary(parts, encoded, non_finite, masked)
