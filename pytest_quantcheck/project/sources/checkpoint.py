"""A Hugging Face checkpoint's files, and the facts about it that are worked out once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TypeVar

from pytest_quantcheck.common.errors import ModelError
from pytest_quantcheck.engine.header import Header
from pytest_quantcheck.inputs.checkpoint_file import CheckpointFile, describe_checkpoint
from pytest_quantcheck.inputs.model_file import ModelFile
from pytest_quantcheck.measurements import checkpoint
from pytest_quantcheck.measurements.integrity.tensors import Weights
from pytest_quantcheck.measurements.integrity.tokenizer import Vocabulary
from pytest_quantcheck.project.runtime import Runtime
from pytest_quantcheck.project.sources.hub import HubSource
from pytest_quantcheck.project.sources.local import Source

T = TypeVar("T")


class CheckpointSource(Source):
    parts: list[str]

    @cached_property
    def _first_seen(self) -> ModelFile:
        config, trusted = self.locate(), self.runtime.settings.trust_remote_code
        paths = (config.with_name(Path(part).name) for part in self.parts)
        return CheckpointFile.of(paths, trusted=trusted)

    @cached_property
    def programs(self) -> str:
        """What runs it."""
        try:
            return ", ".join(f"{name} {version(name)}" for name in ("transformers", "torch"))
        except PackageNotFoundError:
            raise ModelError(
                f"{self.label} is a checkpoint, which needs an extra: "
                'pip install "pytest-quantcheck[checkpoint]"'
            ) from None

    @property
    def key(self) -> tuple[str, str, bool]:
        programs = self.programs  # A missing extra is told before any download.
        return self.sha256, programs, self.runtime.settings.trust_remote_code

    @property
    def loaded_size(self) -> int:
        return 2 * self.size  # Most are stored in 16 bits.

    @cached_property
    def header(self) -> Header:
        _ = self.programs
        return self._by_version("header", Header, describe_checkpoint, "Reading")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self._of_tokenizer("vocabulary", Vocabulary, checkpoint.read_vocabulary)

    @cached_property
    def end_tokens(self) -> list[int]:
        return self._of_tokenizer("ends", list[int], checkpoint.end_tokens)

    @cached_property
    def weights(self) -> Weights:
        """Converters rename and rearrange tensors, so only its predictions are compared."""
        return Weights(replace(self.header, tensors=()), {})

    def tokenize(self, texts: Sequence[str]) -> dict[str, list[int]]:
        doing = f"Tokenizing with {self.label}"
        return self.runtime.run(checkpoint.tokenize_each, self.file, texts, doing=doing)

    def _of_tokenizer(self, kind: str, shape: type[T], job: Callable[[ModelFile], T]) -> T:
        runtime, doing = self.runtime, f"Reading the tokenizer of {self.label}"
        return runtime.cache.remember(
            runtime.cache.folder(kind, *self.key),
            shape,
            lambda: runtime.run(job, self.file, doing=doing),
        )


class LocalCheckpoint(CheckpointSource):
    def __init__(self, runtime: Runtime, folder: Path, parts: list[str], label: str) -> None:
        super().__init__(runtime, folder, label)
        self.parts = parts

    def locate(self) -> Path:
        return self.path / self.parts[0]


class HubCheckpoint(CheckpointSource, HubSource):
    pass
