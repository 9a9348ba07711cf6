"""Every setting, its default and what it may be."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainValidator,
    StrictBool,
    model_validator,
)

from pytest_quantcheck.common.errors import SettingsError
from pytest_quantcheck.common.metrics import metric
from pytest_quantcheck.common.text import suggestion
from pytest_quantcheck.common.validation import Count, Seconds, Table, validate
from pytest_quantcheck.engine.options import MAX_CONTEXT, EngineOptions
from pytest_quantcheck.inputs.corpus import Corpora
from pytest_quantcheck.inputs.locations import Place, Places, listed
from pytest_quantcheck.inputs.recipe import Recipe

_MARKER_TABLES = ("engine", "latency")


def _parse_limits(written: object) -> dict[str, float | None]:
    if not isinstance(written, dict):
        raise ValueError('expected a table of limits under a quant pattern, such as [limits."*"]')
    known = {name: metric(name) for name in written}
    return {
        name: None if value is False else known[name].parse_limit(value)
        for name, value in written.items()
    }


Limits = Annotated[dict[str, float | None], PlainValidator(_parse_limits)]  # None lifts a limit.
MetricName = Annotated[str, AfterValidator(lambda name: metric(name).name)]
Patterns = Annotated[list[str], BeforeValidator(listed)]
Length = Annotated[Count, Field(le=MAX_CONTEXT)]


class Protocol(Table):
    """What is scored. A marker can override each of these."""

    corpus: Corpora | None = None
    chunk_tokens: Annotated[Length, Field(ge=8)] = 512
    chunks: Count | None = None


class NamedQuant(Recipe):
    file: Place | None = None
    engine: EngineOptions = Field(default_factory=EngineOptions)
    accept: Patterns = Field(default_factory=list)

    @model_validator(mode="after")
    def _require_one_source(self) -> Self:
        if bool(self.file) == bool(self.model_fields_set & Recipe.model_fields.keys()):
            raise ValueError("give either `file`, or a recipe with a `type`")
        if not (self.file or self.type):
            raise ValueError("a recipe needs a `type`")
        return self


class LatencySettings(Table):
    prompt_tokens: Length = 512
    decode_tokens: Length = 64
    depth: Annotated[int, Field(strict=True, ge=0, le=MAX_CONTEXT)] = 0
    rounds: Annotated[Count, Field(le=1000)] = 6


class Tolerance(Table):
    """A metric may worsen by the larger of the two."""

    relative: Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)] = 0.0
    absolute: Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)] = 0.0


class SnapshotSettings(Table):
    file: Place | None = None
    metrics: Annotated[list[MetricName], BeforeValidator(listed)] = Field(default_factory=list)
    tolerance: dict[MetricName, Tolerance] = Field(default_factory=dict)


class Settings(Protocol):
    baseline: Place | None = None
    quants: Places | None = None
    quant: dict[str, NamedQuant] = Field(default_factory=dict)
    reference_precision: Literal["sketch", "full"] = "sketch"
    engine: EngineOptions = Field(default_factory=EngineOptions)
    baseline_engine: EngineOptions = Field(default_factory=EngineOptions)
    limits: dict[str, Limits] = Field(default_factory=dict)
    accept: Patterns = Field(default_factory=list)
    latency: LatencySettings = Field(default_factory=LatencySettings)
    snapshot: SnapshotSettings = Field(default_factory=SnapshotSettings)
    early_stop: StrictBool = False
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.99
    quote_corpus: StrictBool = True
    junit_properties: StrictBool = True
    cache: Place | None = None
    cache_size: ByteSize = ByteSize(100 << 30)
    keep_downloads: StrictBool = True
    trust_remote_code: StrictBool = False
    stall_timeout: Seconds = 1800.0

    def with_marker(self, marked: Mapping[str, object], root: Path) -> "Settings":
        """A marker's keywords are keys of the protocol, or of a table that a test may override."""
        known = dict.fromkeys(Protocol.model_fields, "")
        known |= {
            key: table
            for table in _MARKER_TABLES
            for key in type(getattr(self, table)).model_fields
        }
        for key in marked.keys() - known.keys():
            raise SettingsError(
                f"The quant marker has no setting {key!r}. {suggestion(key, known)}"
            )

        def given(table: str, model: type[Table]) -> Table:
            own = {key: value for key, value in marked.items() if known[key] == table}
            return validate(model, own, "The quant marker", root=root)

        tables = {name: getattr(self, name) for name in _MARKER_TABLES}
        return self.overridden_by(given("", Protocol)).model_copy(
            update={name: old.overridden_by(given(name, type(old))) for name, old in tables.items()}
        )
