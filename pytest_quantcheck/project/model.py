"""A model under given engine settings: what `baseline_model` and `quantized_model` give."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pytest_quantcheck.common.files import digest
from pytest_quantcheck.engine.options import EngineOptions
from pytest_quantcheck.isolation.machine import available_cpus
from pytest_quantcheck.isolation.worker import Worker
from pytest_quantcheck.measurements import inference
from pytest_quantcheck.measurements.scoring import Runnable
from pytest_quantcheck.project.source import Source

T = TypeVar("T")


class Model:
    def __init__(self, name: str, source: Source, engine: EngineOptions) -> None:
        self.name, self.source, self.engine = name, source, engine
        self.runtime = source.runtime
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

    def unload(self) -> None:
        """Free the memory that `logits`, `generate` and `embed` hold between calls."""
        self._own_process.close()

    @property
    def key(self) -> str:
        """Names the logits that this model gives."""
        return digest(self.source.sha256, self.engine.affecting_logits(), self.runtime.build.key)

    def runnable(self, *, alone: bool = False) -> Runnable:
        """With its share of the CPUs, or with all if it will run alone."""
        threads = self.engine.threads or (available_cpus() if alone else self.runtime.threads)
        _ = self.source.header  # Its messages say more than llama.cpp's.
        return Runnable(self.source.file, self.engine.model_copy(update={"threads": threads}))

    def _call(self, job: Callable[..., T], *arguments: object) -> T:
        return self.runtime.run(
            job, self.runnable(), *arguments, doing=f"Running {self.name}", worker=self._own_process
        )
