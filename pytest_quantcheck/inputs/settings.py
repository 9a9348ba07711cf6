"""Every setting, its default and what it may be."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    StrictBool,
    TypeAdapter,
    ValidationInfo,
    model_validator,
)

from pytest_quantcheck.common.errors import SettingsError
from pytest_quantcheck.common.metrics import metric
from pytest_quantcheck.common.text import suggestion
from pytest_quantcheck.common.validation import Count, Seconds, Table, parse_bytes, validate
from pytest_quantcheck.engine.model import Pooling
from pytest_quantcheck.engine.options import MAX_CONTEXT, EngineOptions
from pytest_quantcheck.inputs.corpus import Corpora
from pytest_quantcheck.inputs.locations import Location, Place, Places, listed
from pytest_quantcheck.inputs.recipe import Recipe

_MARKER_TABLES = ("engine", "latency", "recall", "generation", "embeddings")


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


class RecallSettings(Table):
    # Default: doubling, up to as many as fit the context.
    words: Annotated[list[Length], BeforeValidator(listed)] = Field(default_factory=list)
    words_per_length: Annotated[Count, Field(le=1 << 16)] = 512
    seed: Annotated[int, Field(strict=True)] = 0


def _parse_prompts(written: object, info: ValidationInfo) -> Any:
    if not isinstance(written, list | tuple):
        return TypeAdapter(Place).validate_python(written, context=info.context)
    if not written or not all(isinstance(prompt, str) and prompt.strip() for prompt in written):
        raise ValueError("expected a file's path, or a list of prompts of which none is blank")
    return list(written)


class GenerationSettings(Table):
    prompts: Annotated[Location | list[str], PlainValidator(_parse_prompts)] | None = None
    max_tokens: Length = 64
    chat: StrictBool = True  # Whether prompts go through the chat template, if there is one.


class EmbeddingSettings(Table):
    pooling: Annotated[Pooling, BeforeValidator(lambda name: str(name).lower())] | None = None
    neighbors: Annotated[Count, Field(le=1000)] = 10


def _parse_log_tolerances(written: object) -> dict[str, float]:
    if not isinstance(written, dict) or not written.keys() <= {"loss", "token_accuracy"}:
        raise ValueError("expected a table such as { loss = 0.1, token_accuracy = 0.03 }")
    return {name: metric(name).parse_limit(value) for name, value in written.items()}


class TrainingLogSettings(Table):
    file: Place
    corpus: str | None = None
    step: Count | Literal["best"] | None = None
    dataset: str | None = None
    tolerance: Annotated[dict[str, float], PlainValidator(_parse_log_tolerances)] = {}


def _file_or_table(written: object) -> object:
    return written if isinstance(written, dict) else {"file": written}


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
    recall: RecallSettings = Field(default_factory=RecallSettings)
    generation: GenerationSettings = Field(default_factory=GenerationSettings)
    embeddings: EmbeddingSettings = Field(default_factory=EmbeddingSettings)
    task: Literal["generation", "embedding"] | None = None  # Default: by the baseline's header.
    training_log: Annotated[TrainingLogSettings, BeforeValidator(_file_or_table)] | None = None
    snapshot: SnapshotSettings = Field(default_factory=SnapshotSettings)
    early_stop: StrictBool = False
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.99
    quote_corpus: StrictBool = True
    junit_properties: StrictBool = True
    cache: Place | None = None
    cache_size: Annotated[int, BeforeValidator(parse_bytes), Field(ge=0)] = 100 << 30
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
