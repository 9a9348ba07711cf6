"""A model under given engine settings: what `baseline_model` and `quantized_model` give."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from pytest_quantcheck.common.files import digest
from pytest_quantcheck.common.validation import Table
from pytest_quantcheck.engine.model import Pooling, no_next_token
from pytest_quantcheck.engine.options import MAX_CONTEXT, EngineOptions
from pytest_quantcheck.inputs.corpus import Corpus
from pytest_quantcheck.inputs.settings import EmbeddingSettings
from pytest_quantcheck.isolation.machine import available_cpus
from pytest_quantcheck.isolation.worker import Worker
from pytest_quantcheck.measurements import inference
from pytest_quantcheck.measurements.embeddings import is_causal, pooling_of
from pytest_quantcheck.measurements.mapping import Job, map_inputs
from pytest_quantcheck.measurements.scoring import Runnable
from pytest_quantcheck.project.sources.local import Source

T = TypeVar("T")


class Keyed(Protocol):
    @property
    def key(self) -> str: ...


class Model:
    def __init__(self, name: str, source: Source, engine: EngineOptions) -> None:
        self.name, self.source, self.engine = name, source, engine
        self.runtime = source.runtime
        self.settings = self.runtime.settings
        self._own_process = Worker(self.runtime.settings.stall_timeout)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def path(self) -> Path:
        """The model's file, or its first shard."""
        return self.source.file.path

    @property
    def metadata(self) -> dict[str, Any]:
        """The GGUF keys. A long array stands as its length and a digest."""
        return dict(self.source.header.metadata)

    def tokenize(self, text: str) -> list[int]:
        """As a prompt is tokenized: special tokens are parsed, and BOS added if the model asks."""
        return self.source.tokenize([text])[text]

    def logits(self, prompt: str | Sequence[int]) -> np.ndarray:
        """One row per token of the prompt, predicting the token after it."""
        return self._call(inference.logits, prompt)

    def generate(self, prompt: str | Sequence[int], max_tokens: int = 64) -> str:
        """The greedy continuation, without the prompt."""
        return self._call(inference.generate, prompt, max_tokens)

    def embed(self, texts: str | Sequence[str]) -> np.ndarray:
        """A text's vector, of length 1, or a row per text. Too long a text is an error."""
        if isinstance(texts, str):
            return np.asarray(self.embed([texts])[0])
        if not (texts := list(texts)):
            raise ValueError("There is no text to embed.")
        context = min(self.engine.context or MAX_CONTEXT, self.trained_context)
        return self._call(inference.embed, texts, self.pooling(), context)

    def unload(self) -> None:
        """Free the memory that `logits`, `generate` and `embed` hold between calls."""
        self._own_process.close()

    @property
    def key(self) -> str:
        """Names the logits that this model gives."""
        return digest(self.source.sha256, self.engine.affecting_logits(), self.runtime.build.key)

    @property
    def trained_context(self) -> int:
        stated = self.source.header.hyperparameter("context_length")
        return min(stated, MAX_CONTEXT) if isinstance(stated, int) and stated > 0 else MAX_CONTEXT

    def pooling(self, settings: EmbeddingSettings | None = None) -> Pooling:
        """How it makes one vector of a text's tokens."""
        chosen = (settings or self.settings.embeddings).pooling
        return chosen or pooling_of(self.source.header, self.source.label)

    def require_decoder(self) -> None:
        if not is_causal(self.source.header):
            raise no_next_token(self.source.label)

    def prepare(self, kind: str, shape: type[T], job: Callable[..., T], *arguments: object) -> T:
        """The inputs that `job` makes for a measurement with this model's tokenizer, cached."""
        runtime = self.runtime
        key = (kind, self.source.sha256, runtime.build.commit, *map(_as_key, arguments))
        return runtime.cache.remember(
            runtime.cache.folder("inputs", *key),
            shape,
            lambda: runtime.run(job, self.runnable(), *arguments, doing=f"Tokenizing for {kind}"),
        )

    def outputs(
        self, kind: str, job: Job, inputs: Sequence[Keyed], *arguments: object, doing: str
    ) -> list[np.ndarray]:
        """What `job` makes of each input with this model, cached input by input."""
        runtime = self.runtime
        results = runtime.cache.segments(kind, self.key, *arguments, model=self.source.label)

        def fill(missing: set[str]) -> None:
            wanted = {one.key: one for one in inputs if one.key in missing}
            runtime.run_model(
                map_inputs, self.runnable(), job, wanted, results, *arguments, doing=doing
            )

        return runtime.gather(results, [one.key for one in inputs], fill)

    def runnable(self, *, alone: bool = False) -> Runnable:
        """With its share of the CPUs, or with all if it will run alone."""
        threads = self.engine.threads or (available_cpus() if alone else self.runtime.threads)
        _ = self.source.header  # Its messages say more than llama.cpp's.
        return Runnable(self.source.file, self.engine.model_copy(update={"threads": threads}))

    def _call(self, job: Callable[..., T], *arguments: object) -> T:
        return self.runtime.run(
            job, self.runnable(), *arguments, doing=f"Running {self.name}", worker=self._own_process
        )


def _as_key(argument: object) -> object:
    if isinstance(argument, Corpus):
        return argument.key
    return argument.model_dump() if isinstance(argument, Table) else argument
