"""The model that quants are compared with: it tokenizes each corpus and gives the reference."""

from collections.abc import Sequence

import numpy as np

from pytest_quantcheck.common.text import counted, size
from pytest_quantcheck.engine.options import EngineOptions
from pytest_quantcheck.inputs.chunks import Chunk, scored_tokens, unpack
from pytest_quantcheck.inputs.corpus import Corpora, Corpus, find_corpora
from pytest_quantcheck.inputs.settings import Settings
from pytest_quantcheck.measurements.chunking import tokenize_corpus
from pytest_quantcheck.measurements.scoring import Task, build_reference
from pytest_quantcheck.project.model import Model
from pytest_quantcheck.project.sources.local import Source
from pytest_quantcheck.storage.reference import Reference
from pytest_quantcheck.storage.sketch import SKETCH, dense_dtype


class Baseline(Model):
    stands_in = False  # Whether it is other than a GGUF model: an export, or a checkpoint.

    def __init__(self, name: str, source: Source, engine: EngineOptions) -> None:
        super().__init__(name, source, engine)
        self.precision = self.runtime.settings.reference_precision
        self._chunks: dict[tuple[Corpus, int], list[Chunk]] = {}
        self._references: dict[int, Reference] = {}

    def facing(self, source: Source) -> "Baseline":  # noqa: ARG002
        """This baseline as one model under test is compared with it."""
        return self

    def settings_for(self, settings: Settings) -> Settings:
        """The settings, with the defaults that this baseline calls for."""
        return settings

    def corpora(self, sources: Corpora | None) -> list[Corpus]:
        return find_corpora(sources)

    def require(self, corpus: Corpus, window: int, count: int | None) -> None:
        """Refuse a protocol that it can give no reference for. A model can give any."""

    def chunks(self, corpus: Corpus, window: int) -> list[Chunk]:
        if (corpus, window) not in self._chunks:
            self._chunks[corpus, window] = self._tokenize(corpus, window)
        return self._chunks[corpus, window]

    def _tokenize(self, corpus: Corpus, window: int) -> list[Chunk]:
        runtime, key = self.runtime, (self._tokenizer_key(), corpus.key, window)
        segments = runtime.cache.segments("tokens", *key, model=self.source.label)

        def fill(_: set[str]) -> None:
            segments.write({"chunks": self._pack(corpus, window, f"Tokenizing {corpus.name}")})

        return unpack(*runtime.gather(segments, ["chunks"], fill))

    def _tokenizer_key(self) -> object:
        return self.source.sha256, self.runtime.build.commit

    def _pack(self, corpus: Corpus, window: int, doing: str) -> np.ndarray:
        return self.runtime.run(tokenize_corpus, self.source.file, corpus, window, doing=doing)

    def reference(self, window: int) -> Reference:
        """What is cached so far. Chunks go by their content, so all corpora share it."""
        if window not in self._references:
            segments = self.runtime.cache.segments(
                "reference",
                *(self.key, window, self.precision),
                model=self.source.label,
                sha256=self.source.sha256,
                llama_cpp=self.runtime.build.commit,
                backend=self.runtime.build.backend(self.engine.gpu_layers),
            )
            self._references[window] = Reference(segments.folder.name, segments)
        return self._references[window]

    def complete_reference(self, task: Task) -> Reference:
        """The reference, with every chunk of the task in it."""
        reference, runtime = self.reference(task.window), self.runtime
        # Parallel workers each start on their own stripe, and then wait for the others'.
        for turn in range(runtime.seats):
            stripe = (runtime.crew.index + turn) % runtime.seats
            chunks = [c for c in task.chunks if int(c.key, 16) % runtime.seats == stripe]
            if reference.missing(chunks):
                with runtime.cache.filling(reference.segments.folder, f"{stripe}-{runtime.seats}"):
                    if missing := reference.missing(chunks):
                        self._extend(reference, task, missing)
        reference.segments.refresh()
        return reference

    def _extend(self, reference: Reference, task: Task, chunks: Sequence[Chunk]) -> None:
        row = (
            SKETCH
            if self.precision == "sketch"
            else dense_dtype(self.source.header.vocabulary_size)
        )
        needed = scored_tokens(chunks) * row.itemsize
        doing = f"Reference from {self.name} on {task.corpus}"
        self.runtime.cache.require_space(needed, doing)
        self.runtime.run_model(
            build_reference,
            *(self.runnable(), task.only(chunks), reference, self.precision),
            doing=f"{doing} ({counted(len(chunks), 'chunk')}, {size(needed)} on disk)",
        )
