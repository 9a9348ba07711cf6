"""A tensor's weights as float32, a slab at a time, through ggml's own decoders."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from pytest_quantcheck.engine.header import Tensor
from pytest_quantcheck.engine.native import ggml

SLAB = 1 << 17  # Weights. Small enough to stay in the CPU's cache.

# ggml has no decoder for these.
_PLAIN = {"F32": "f4", "F64": "f8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}


def read_weights(file: BinaryIO, tensor: Tensor, start: int, stop: int) -> Iterator[np.ndarray]:
    """Yield weights `start` to `stop`, both at row boundaries. Each slab overwrites the last."""
    traits = ggml("ggml_get_type_traits")(tensor.type_id).contents
    raw = np.empty(min(SLAB, stop - start) // traits.block_length * traits.block_bytes, np.uint8)
    slab = np.empty(min(SLAB, stop - start), np.float32)
    file.seek(tensor.offset + start // traits.block_length * traits.block_bytes)
    for first in range(start, stop, SLAB):
        count = min(SLAB, stop - first)
        stored = raw[: count // traits.block_length * traits.block_bytes]
        file.readinto(stored)  # type: ignore[attr-defined]
        if tensor.type in _PLAIN:
            yield stored.view(_PLAIN[tensor.type]).astype(np.float32, copy=False)
        else:
            traits.to_float(stored.ctypes.data, slab.ctypes.data, count)
            yield slab[:count]
