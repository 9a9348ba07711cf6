"""A GGUF model's file, and the facts about it that are worked out once and cached."""

import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pytest_quantcheck.engine.header import Header
from pytest_quantcheck.inputs.corpus import Corpus
from pytest_quantcheck.inputs.model_file import ModelFile, describe, hash_model
from pytest_quantcheck.measurements.integrity.finding import Finding
from pytest_quantcheck.measurements.integrity.tensor_summary import TensorSummary, summarize_tensors
from pytest_quantcheck.measurements.integrity.tensors import Weights
from pytest_quantcheck.measurements.integrity.tokenizer import (
    Vocabulary,
    read_vocabulary,
    tokenize_each,
)
from pytest_quantcheck.project.runtime import Runtime

T = TypeVar("T")

_COARSEST_CLOCK = 2e9  # Nanoseconds. A file this fresh could change again and keep its times.


class Source:
    is_at_hand = True  # Whether reading it takes no download and no quantizing.

    def __init__(self, runtime: Runtime, path: Path, label: str) -> None:
        self.runtime, self.path, self.label = runtime, path, label

    def locate(self) -> Path:
        """Where the model is. Other sources make or fetch it first."""
        return self.path

    @cached_property
    def _first_seen(self) -> ModelFile:
        return ModelFile.at(self.locate())

    @property
    def file(self) -> ModelFile:
        self._first_seen.require_unchanged()
        return self._first_seen

    @property
    def outline(self) -> ModelFile:
        """For the names of its shards, which take no download."""
        return self.file

    @property
    def size(self) -> int:
        return self.file.size

    @property
    def loaded_size(self) -> int:
        """The memory that its weights take here."""
        return self.size

    @cached_property
    def header(self) -> Header:
        return self._by_version("header", Header, describe, "Reading")

    @cached_property
    def sha256(self) -> str:
        _ = self.header  # What is wrong with a file is quicker to tell than its hash.
        return self.content_hash()

    def content_hash(self) -> str:
        return self._by_version("hash", str, hash_model, "Hashing")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        runtime, doing = self.runtime, f"Reading the tokenizer of {self.label}"
        return runtime.cache.remember(
            runtime.cache.folder("vocabulary", self.sha256, runtime.build.commit),
            Vocabulary,
            lambda: runtime.run(read_vocabulary, self.file, doing=doing),
        )

    @cached_property
    def weights(self) -> Weights:
        runtime, doing = self.runtime, f"Scanning the weights of {self.label}"
        summaries = runtime.cache.remember(
            runtime.cache.folder("tensors", self.sha256),
            dict[str, TensorSummary],
            lambda: runtime.run(
                summarize_tensors, self.file, self.header, runtime.threads, doing=doing
            ),
        )
        return Weights(self.header, summaries)

    def provenance(self, corpora: Sequence[Corpus]) -> list[Finding]:  # noqa: ARG002
        """Faults in how the file was made, which only a source that makes it can know."""
        return []

    def tokenize(self, texts: Sequence[str]) -> dict[str, list[int]]:
        """Tokens by text, for as many of the texts as this source can tokenize."""
        doing = f"Tokenizing with {self.label}"
        return self.runtime.run(tokenize_each, self.file, texts, doing=doing)

    def release(self) -> None:
        """Free the disk that a temporary copy takes. It is fetched again if it is needed."""

    def _version(self) -> object:
        """What changes whenever the model does, or None if nothing can be trusted to."""
        file = self.file
        if any(0 <= time.time_ns() - stamp.modified < _COARSEST_CLOCK for stamp in file.stamps):
            return None
        return str(file.path), list(map(astuple, file.stamps))

    def _by_version(self, kind: str, shape: type[T], job: Callable[[ModelFile], T], verb: str) -> T:
        runtime, version = self.runtime, self._version()

        def compute() -> T:
            return runtime.run(job, self.file, doing=f"{verb} {self.label}")

        if version is None:
            return compute()
        return runtime.cache.remember(runtime.cache.folder(kind, version), shape, compute)
