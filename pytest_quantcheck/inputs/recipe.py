"""How to make a quant from the baseline."""

from typing import Annotated

from pydantic import AfterValidator

from pytest_quantcheck.common.text import suggestion
from pytest_quantcheck.common.validation import Table
from pytest_quantcheck.engine.quantize import FILE_TYPES

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}  # As llama-quantize has them.


def _known_file_type(written: str) -> str:
    name = _ALIASES.get(written.upper(), written.upper())
    if name not in FILE_TYPES:
        raise ValueError(f"unknown quant type {written!r}. {suggestion(written, FILE_TYPES)}")
    return name


class Recipe(Table):
    type: Annotated[str, AfterValidator(_known_file_type)] | None = None
