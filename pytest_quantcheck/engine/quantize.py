"""Quantizing a model."""

import ctypes
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from pytest_quantcheck.common.errors import ModelError
from pytest_quantcheck.engine import native


def _constants(prefix: str) -> dict[str, int]:
    return {k.removeprefix(prefix): v for k, v in vars(llama_cpp).items() if k.startswith(prefix)}


FILE_TYPES = {"F32": llama_cpp.LLAMA_FTYPE_ALL_F32} | _constants("LLAMA_FTYPE_MOSTLY_")

# llama-cpp-python leaves out three, and lists some that hold no weights.
TENSOR_TYPES = {"BF16": 30, "TQ1_0": 34, "TQ2_0": 35} | {
    name: value
    for name, value in _constants("GGML_TYPE_").items()
    if not re.fullmatch(r"I\d+|F64|Q8_1|Q8_K|COUNT", name)
}


@dataclass(frozen=True)
class Mix:
    """Which type each tensor gets. The fields are llama-quantize's options."""

    type: str
    tensor_types: Sequence[tuple[str, str]] = ()  # The first pattern that matches wins.
    token_embedding_type: str | None = None
    output_tensor_type: str | None = None
    leave_output_tensor: bool = False
    pure: bool = False
    allow_requantize: bool = False


def quantize(
    source: Path, target: Path, mix: Mix, importance: Mapping[str, np.ndarray], threads: int
) -> None:
    """`importance` holds each weight's mean squared inputs, as contiguous float32."""
    native.start()
    native.take_log()
    params = llama_cpp.llama_model_quantize_default_params()
    floats = ctypes.POINTER(ctypes.c_float)
    entries = [(k.encode(), v.ctypes.data_as(floats), v.size) for k, v in importance.items()]
    overrides = [(pattern.encode(), TENSOR_TYPES[name]) for pattern, name in mix.tensor_types]
    native.set_fields(
        params,
        ftype=FILE_TYPES[mix.type],
        nthread=threads,
        imatrix=_terminated(llama_cpp.llama_model_imatrix_data, entries),
        tt_overrides=_terminated(llama_cpp.llama_model_tensor_override, overrides),
        quantize_output_tensor=not mix.leave_output_tensor,
        pure=mix.pure,
        allow_requantize=mix.allow_requantize,
    )
    for field in ("token_embedding_type", "output_tensor_type"):
        if name := getattr(mix, field):
            native.set_fields(params, **{field: TENSOR_TYPES[name]})
    if llama_cpp.llama_model_quantize(
        os.fsencode(source), os.fsencode(target), ctypes.byref(params)
    ):
        raise ModelError(f"Cannot quantize {source} to {mix.type}: {native.last_error()}")


def _terminated(struct: Any, rows: Sequence[tuple[object, ...]]) -> Any:
    """A C array that ends in a zeroed entry, or NULL without any rows."""
    return (struct * (len(rows) + 1))(*rows) if rows else None
