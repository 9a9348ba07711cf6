"""A Hugging Face checkpoint as the baseline, or as a model under test."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pytest_quantcheck.common.files import digest
from pytest_quantcheck.engine.header import Header
from pytest_quantcheck.inputs.corpus import Corpus
from pytest_quantcheck.inputs.model_file import ModelFile
from pytest_quantcheck.measurements import checkpoint
from pytest_quantcheck.measurements.integrity.metadata import TEMPLATE_PREFIX
from pytest_quantcheck.measurements.integrity.tensors import Weights
from pytest_quantcheck.measurements.integrity.tokenizer import TOKENS, Vocabulary
from pytest_quantcheck.measurements.scoring import Runnable
from pytest_quantcheck.project.baseline import Baseline
from pytest_quantcheck.project.model import Model
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.project.sources.checkpoint import CheckpointSource
from pytest_quantcheck.project.sources.local import Source

_ADDS_BOS, _EOS = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.eos_token_id"
_SPACE_MARK = "▁".encode().decode("latin-1")


class _Checkpoint(Model):
    @cached_property
    def checkpoint(self) -> CheckpointSource:
        source = self.source.original if isinstance(self.source, Counterpart) else self.source
        assert isinstance(source, CheckpointSource)
        return source

    @property
    def key(self) -> str:
        return digest(*self.checkpoint.key)

    def runnable(self, *, alone: bool = False) -> Runnable:
        usual = super().runnable(alone=alone)
        return checkpoint.RunnableCheckpoint(usual.file, usual.options)


class CheckpointQuant(_Checkpoint, Quant):
    """A checkpoint under test, against another."""


class CheckpointBaseline(_Checkpoint, Baseline):
    stands_in = True

    def facing(self, source: Source) -> Baseline:
        view = copy.copy(self)
        view.source = Counterpart(self.checkpoint, source)
        return view

    def _tokenizer_key(self) -> object:
        return self.checkpoint.key

    def _pack(self, corpus: Corpus, window: int, doing: str) -> np.ndarray:
        file = self.checkpoint.file
        return self.runtime.run(checkpoint.tokenize_corpus, file, corpus, window, doing=doing)


class Counterpart(Source):
    """A checkpoint in the terms of one model under test, for the integrity check.

    It is that model itself, but for whatever the checkpoint states otherwise.
    """

    def __init__(self, original: CheckpointSource, model: Source) -> None:
        super().__init__(original.runtime, original.path, original.label)
        self.original, self._model = original, model
        self.is_at_hand = original.is_at_hand and model.is_at_hand

    @property
    def file(self) -> ModelFile:
        return self.original.file

    @cached_property
    def sha256(self) -> str:
        return self.original.sha256

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.original.vocabulary

    @cached_property
    def weights(self) -> Weights:
        return self._model.weights

    def tokenize(self, texts: Sequence[str]) -> dict[str, list[int]]:
        return self.original.tokenize(checkpoint.fair_probes(texts))

    @cached_property
    def header(self) -> Header:
        original, own = self.original.header, self._model.header
        stated = {}
        for key, value in original.metadata.items():
            section, _, name = key.partition(".")
            if section == original.architecture and own.hyperparameter(name) is not None:
                stated[f"{own.architecture}.{name}"] = value
            elif key == TEMPLATE_PREFIX:
                stated[key] = value
        cache = self.runtime.cache
        folder = cache.folder(
            "tokenizers", *self.original.key, self._model.sha256, self.runtime.build.commit
        )
        stated |= cache.remember(folder, dict[str, Any], self._tokenizer_differences)
        real = len(self.vocabulary.texts) if TOKENS in stated else own.real_tokens
        return replace(own, metadata=own.metadata | stated, real_tokens=real)

    def _tokenizer_differences(self) -> dict[str, Any]:
        """The GGUF keys that would have to change. Only the nearest cause is named."""
        expected, found = self.vocabulary, self._model.vocabulary
        pairs = zip(expected.texts, found.texts, strict=False)
        # llama.cpp gives no text for a token that is marked unused.
        if len(found.texts) < len(expected.texts) or any(
            a and b and a.replace(_SPACE_MARK, " ") != b.replace(_SPACE_MARK, " ") for a, b in pairs
        ):
            return {TOKENS: "those of the checkpoint"}
        differences: dict[str, Any] = {}
        ends = self.original.end_tokens
        if ends and found.in_effect[_EOS] not in ends:
            differences[_EOS] = expected.in_effect[_EOS]
        if expected.in_effect[_ADDS_BOS] != found.in_effect[_ADDS_BOS]:
            differences[_ADDS_BOS] = bool(expected.in_effect[_ADDS_BOS])
        elif self._model.tokenize(list(expected.probes)) != expected.probes:
            differences["tokenizer.ggml.pre"] = "the checkpoint's tokenizer"
        return differences
