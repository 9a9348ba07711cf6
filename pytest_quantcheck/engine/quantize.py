"""Quantizing a model."""

import ctypes
import os
from pathlib import Path

import llama_cpp

from pytest_quantcheck.common.errors import ModelError
from pytest_quantcheck.engine import native

_PREFIX = "LLAMA_FTYPE_MOSTLY_"

FILE_TYPES: dict[str, int] = {"F32": llama_cpp.LLAMA_FTYPE_ALL_F32} | {
    name.removeprefix(_PREFIX): value
    for name, value in vars(llama_cpp).items()
    if name.startswith(_PREFIX)
}


def quantize(source: Path, target: Path, file_type: str, threads: int) -> None:
    native.start()
    native.take_log()
    params = llama_cpp.llama_model_quantize_default_params()
    native.set_fields(params, ftype=FILE_TYPES[file_type], nthread=threads)
    if llama_cpp.llama_model_quantize(
        os.fsencode(source), os.fsencode(target), ctypes.byref(params)
    ):
        raise ModelError(f"Cannot quantize {source} to {file_type}: {native.last_error()}")
