"""How to make a quant from the baseline."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Annotated, Self

from pydantic import AfterValidator, Field, StrictBool, model_validator

from pytest_quantcheck.common.text import suggestion
from pytest_quantcheck.common.validation import Count, Table
from pytest_quantcheck.engine.quantize import FILE_TYPES, TENSOR_TYPES, Mix
from pytest_quantcheck.inputs.corpus import Text

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}  # As llama-quantize has them.


def _known(types: Mapping[str, int], kind: str, written: str) -> str:
    name = written.upper() if written.upper() in types else _ALIASES.get(written.upper())
    if name is None:
        raise ValueError(f"unknown {kind} type {written!r}. {suggestion(written, types)}")
    return name


def _pattern(written: str) -> str:
    try:
        return re.compile(written.lower()).pattern  # In lower case, as llama-quantize takes it.
    except (re.error, RecursionError, OverflowError) as cause:
        raise ValueError(f"{written!r} is not a regular expression: {cause}") from None


FileType = Annotated[str, AfterValidator(partial(_known, FILE_TYPES, "quant"))]
TensorType = Annotated[str, AfterValidator(partial(_known, TENSOR_TYPES, "tensor"))]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_pattern)]


class Recipe(Table):
    type: FileType | None = None
    tensor_types: dict[Pattern, TensorType] = Field(default_factory=dict)
    token_embedding_type: TensorType | None = None
    output_tensor_type: TensorType | None = None
    leave_output_tensor: StrictBool = False
    pure: StrictBool = False
    allow_requantize: StrictBool = False
    imatrix: Text | None = None  # A matrix, or the text to compute one from.
    imatrix_text: Text | None = None  # What a given matrix was computed from.
    imatrix_chunks: Count | None = None

    @model_validator(mode="after")
    def _refuse_keys_without_effect(self) -> Self:
        if self.tensor_types and self.type in ("F32", "F16", "BF16"):
            raise ValueError(f"llama.cpp ignores `tensor_types` when the type is {self.type}")
        if (self.imatrix_text or self.imatrix_chunks) and not self.imatrix:
            raise ValueError("`imatrix_text` and `imatrix_chunks` need an `imatrix`")
        return self

    @property
    def mix(self) -> Mix:
        values = {field.name: getattr(self, field.name) for field in fields(Mix)}
        return replace(Mix(**values), tensor_types=tuple(self.tensor_types.items()))
