"""Evaluation text."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator, TypeAdapter, ValidationInfo

from pytest_quantcheck.common.errors import CorpusError, SettingsError
from pytest_quantcheck.common.files import digest, read_text
from pytest_quantcheck.inputs.locations import Location, Place, Places

BUILTIN = "builtin-1"
MAX_CORPUS_BYTES = 256 << 20

_BUILTIN_FILE = Path(__file__).with_name(f"{BUILTIN}.txt")


def _parse_corpus(written: object, info: ValidationInfo) -> Any:
    if not written:
        raise ValueError("expected a path, a list of paths or a table of named paths")
    shape = dict[str, Place] if isinstance(written, dict) else Places
    return TypeAdapter(shape).validate_python(written, context=info.context)


Corpora = Annotated[dict[str, Location] | list[Location], PlainValidator(_parse_corpus)]


@dataclass(frozen=True)
class Corpus:
    name: str
    files: tuple[Path, ...]

    @property
    def is_builtin(self) -> bool:
        return self.files == (_BUILTIN_FILE,)

    @cached_property
    def texts(self) -> list[str]:
        """One string per document or chat, or one per running text."""
        # llama-perplexity drops one final line feed.
        texts = (read_text(file, MAX_CORPUS_BYTES, CorpusError) for file in self.files)
        return [text.removesuffix("\n") for text in texts]

    @cached_property
    def text(self) -> str:
        return "\n".join(self.texts)

    @cached_property
    def key(self) -> str:
        return digest(self.text)


def pick_corpora(sources: Corpora | None, configured: Mapping[str, Corpus]) -> list[Corpus]:
    """A marker's corpora, which may name configured ones."""
    if not isinstance(sources, list):
        return find_corpora(sources)
    named = [configured[source.written] for source in sources if source.written in configured]
    return named + find_corpora([source for source in sources if source.written not in configured])


def find_corpora(sources: Corpora | None) -> list[Corpus]:
    """The corpora that the `corpus` setting describes. Nothing is read yet."""
    if sources is None:
        return [Corpus(BUILTIN, (_BUILTIN_FILE,))]
    if isinstance(sources, dict):
        return [Corpus(name, _files(source)) for name, source in sources.items()]
    files = list(dict.fromkeys(file for source in sources for file in _files(source)))
    stems = [file.stem for file in files]
    return [
        Corpus(
            file.stem if stems.count(file.stem) == 1 else f"{file.parent.name}/{file.name}", (file,)
        )
        for file in files
    ]


def _files(source: Location) -> tuple[Path, ...]:
    if source.written == BUILTIN:
        return (_BUILTIN_FILE,)
    files = tuple(path for path in source.matches() if path.is_file())
    if not files:
        raise SettingsError(f"corpus: no file matches {source.path}.")
    return files
