"""An exported reference, standing in for the baseline model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from pytest_quantcheck.common.errors import CorpusError, EngineError, ModelError, SettingsError
from pytest_quantcheck.common.files import digest
from pytest_quantcheck.common.text import counted
from pytest_quantcheck.engine.header import Header
from pytest_quantcheck.engine.options import EngineOptions
from pytest_quantcheck.inputs.chunks import Chunk
from pytest_quantcheck.inputs.corpus import BUILTIN, Corpora, Corpus, TextSource, find_corpora
from pytest_quantcheck.inputs.documents import Document
from pytest_quantcheck.inputs.naming import matches, stem
from pytest_quantcheck.inputs.settings import Settings
from pytest_quantcheck.measurements.integrity.tensors import Weights
from pytest_quantcheck.measurements.integrity.tokenizer import Vocabulary
from pytest_quantcheck.measurements.scoring import Runnable, Task
from pytest_quantcheck.project.baseline import Baseline
from pytest_quantcheck.project.sources.local import Source
from pytest_quantcheck.project.stand_ins.export_file import (
    SIGNATURE,
    Export,
    HeldCorpus,
    Manifest,
    read_export,
)
from pytest_quantcheck.storage.reference import ExportedSegments, Reference


def is_export(source: Source) -> bool:
    with suppress(OSError):
        if source.path.is_file():
            with source.path.open("rb") as file:
                if file.read(len(SIGNATURE)) == SIGNATURE:
                    return True
    return source.path.suffix.lower() in (".h5", ".hdf5")


class ExportedSource(Source):
    """Gives the facts of the model that was exported."""

    def __init__(self, file: Source) -> None:
        super().__init__(file.runtime, file.path, file.label)
        self._file = file

    def locate(self) -> Path:
        raise self.absence()

    def absence(self) -> ModelError:
        return ModelError(
            f"The baseline {self.label} is an exported reference, and this needs the model itself "
            f"({self.manifest.file}). Run it on a machine that has the model."
        )

    @cached_property
    def export(self) -> Export:
        path = self._file.file.path
        try:
            return self.runtime.run(read_export, path, doing=f"Reading {self.label}")
        except EngineError:
            raise ModelError(
                f"{path} is damaged: HDF5 failed on it. Copy or export it again."
            ) from None

    @property
    def manifest(self) -> Manifest:
        return self.export.manifest

    @property
    def size(self) -> int:
        return self.manifest.size

    @property
    def loaded_size(self) -> int:
        return 0

    @cached_property
    def header(self) -> Header:
        return self.manifest.header

    def content_hash(self) -> str:
        return self.manifest.sha256

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.manifest.vocabulary

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.header, self.manifest.tensors)

    def tokenize(self, texts: Sequence[str]) -> dict[str, list[int]]:
        probes = self.vocabulary.probes
        return {text: probes[text] for text in texts if text in probes}


@dataclass(frozen=True, kw_only=True)
class CarriedCorpus(Corpus):
    """A corpus that is here only as the tokens in an exported reference."""

    source: ExportedSource

    @cached_property
    def documents(self) -> list[Document]:
        pieces = self.source.vocabulary.pieces
        chunks = self.source.export.chunks[self.name]
        spelled = (b"".join(pieces[token] for token in chunk.tokens.tolist()) for chunk in chunks)
        return [Document(self.source.label, text.decode(errors="replace")) for text in spelled]


def _names_of(source: TextSource) -> list[str]:
    """Patterns for the names that an unnamed source's corpora had where their files were."""
    if function := source.reader.function:
        return [function]
    paths = [PurePath(place.written.removesuffix(".gz")) for place in source.path or ()]
    return [name for path in paths for name in (path.stem, path.name)]


class ExportedBaseline(Baseline):
    stands_in = True
    source: ExportedSource

    def __init__(self, file: Source, engine: EngineOptions) -> None:
        super().__init__(stem(file.path.name), ExportedSource(file), engine)
        self.manifest = self.source.manifest
        self.name, self.precision = self.manifest.name, self.manifest.precision

    @property
    def key(self) -> str:
        entries = self.source.export.entries
        return digest(self.source.sha256, {key: entry.crc32 for key, entry in entries.items()})

    def runnable(self, *, alone: bool = False) -> Runnable:  # noqa: ARG002
        raise self.source.absence()

    def tokenize(self, text: str) -> list[int]:  # noqa: ARG002
        raise self.source.absence()

    def settings_for(self, settings: Settings) -> Settings:
        if "chunk_tokens" in settings.model_fields_set:
            return settings
        return settings.model_copy(update={"chunk_tokens": self.manifest.chunk_tokens})

    def corpora(self, sources: Corpora | None) -> list[Corpus]:
        """Those of the settings, where the export's tokens serve for any whose file is absent."""
        if sources is None:
            return [self._carried(held.name) for held in self.manifest.corpora]
        try:
            return find_corpora(sources)
        except SettingsError:
            if isinstance(sources, dict):
                parts = [self._found_or_carried({k: v}, [k]) for k, v in sources.items()]
            else:
                parts = [self._found_or_carried([s], _names_of(s)) for s in sources]
            return [corpus for part in parts for corpus in part]

    def _found_or_carried(self, sources: Corpora, patterns: list[str]) -> list[Corpus]:
        try:
            return find_corpora(sources)
        except SettingsError as absent:
            names = [
                held.name
                for held in self.manifest.corpora
                # The groups of a split corpus go by its name, a slash and their own.
                if any(matches(p, held.name, held.name.partition("/")[0]) for p in patterns)
            ]
            if names:
                return list(map(self._carried, names))
            raise SettingsError(f"{absent} {self._holdings}") from None

    def _carried(self, name: str) -> Corpus:
        if name == BUILTIN:
            return find_corpora(None)[0]
        return CarriedCorpus(name, (self.source.path,), source=self.source)

    @property
    def _holdings(self) -> str:
        names = ", ".join(held.name for held in self.manifest.corpora)
        return f"{self.source.label} holds a reference for: {names}."

    def held(self, corpus: Corpus) -> HeldCorpus:
        for held in self.manifest.corpora:
            carried = isinstance(corpus, CarriedCorpus)
            if held.name == corpus.name if carried else held.key == corpus.key:
                return held
        raise CorpusError(
            f"The corpus {corpus.name} is another text than was exported. {self._holdings} "
            "Export again on this text, or leave `corpus` unset to use the exported tokens."
        )

    def require(self, corpus: Corpus, window: int, count: int | None) -> None:
        held, label = self.held(corpus), self.source.label
        if window != self.manifest.chunk_tokens:
            raise SettingsError(
                f"{label} was exported with chunk_tokens = {self.manifest.chunk_tokens}, "
                f"not {window}. Use that, or export again."
            )
        if count and held.chunks < min(count, held.all_chunks):
            raise SettingsError(
                f"{label} holds only {counted(held.chunks, 'chunk')} of {corpus.name}, "
                f"and `chunks` is {count}. Lower that, or export again."
            )

    def chunks(self, corpus: Corpus, window: int) -> list[Chunk]:
        self.require(corpus, window, None)
        return self.source.export.chunks[self.held(corpus).name]

    def reference(self, window: int) -> Reference:
        if window not in self._references:
            entries = self.source.export.entries
            self._references[window] = Reference(
                self.key, ExportedSegments(self.source.path, entries)
            )
        return self._references[window]

    def complete_reference(self, task: Task) -> Reference:
        reference = self.reference(task.window)
        if reference.missing(task.chunks):
            raise self.source.absence()
        return reference
