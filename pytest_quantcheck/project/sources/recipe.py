"""A quant that is made from the baseline on first use, and cached."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath

from pytest_quantcheck.common.errors import CorpusError, SettingsError
from pytest_quantcheck.common.files import replacing
from pytest_quantcheck.common.text import size
from pytest_quantcheck.inputs.corpus import Corpus, TextSource
from pytest_quantcheck.inputs.imatrix_file import is_imatrix
from pytest_quantcheck.inputs.model_file import ModelFile, hash_model
from pytest_quantcheck.inputs.naming import nominal_bits
from pytest_quantcheck.inputs.recipe import Recipe
from pytest_quantcheck.measurements.integrity.finding import Finding
from pytest_quantcheck.measurements.overlap import SeenText
from pytest_quantcheck.measurements.quantizing import imatrix_datasets, make_quant
from pytest_quantcheck.project.sources.imatrix_program import compute_imatrix
from pytest_quantcheck.project.sources.local import Source

OVERLAP = "imatrix_overlap"
_CHANCE_OVERLAP = 0.05  # Stock phrases and boilerplate recur in any two texts of a kind.


class RecipeSource(Source):
    is_at_hand = False

    def __init__(self, baseline: Source, recipe: Recipe) -> None:
        assert recipe.type
        super().__init__(baseline.runtime, Path(f"{recipe.type}.gguf"), f"recipe:{recipe.type}")
        self._baseline, self._recipe = baseline, recipe

    def locate(self) -> Path:
        given, text = self._given_matrix, self._text
        imatrix = given.content_hash() if given else text and self._text_key(text)
        key = (self._baseline.sha256, astuple(self._recipe.mix), imatrix, self.runtime.build.key)
        return self._cached(self.runtime.cache.folder("quant", *key) / self.path, self._quantize)

    def provenance(self, corpora: Sequence[Corpus]) -> list[Finding]:
        """A quant does better on the text that it was tuned on than on any other."""
        if not (self._recipe.imatrix and corpora):
            return []
        if self._text:
            return list(self._overlaps([self._text], corpora))
        traced = {name: self._trace(name) for name in self._datasets}
        return [
            *self._overlaps([text for text in traced.values() if text], corpora),
            *(
                Finding(
                    OVERLAP,
                    f"its imatrix was computed from {name}, which by its name is the corpus "
                    f"{corpus.name}. If it is not, give that text as `imatrix_text`.",
                )
                for name, text in traced.items()
                for corpus in corpora
                if not text and any(_could_be(name, file) for file in corpus.files)
            ),
        ]

    @cached_property
    def _given_matrix(self) -> Source | None:
        recipe = self._recipe
        places = (recipe.imatrix and recipe.imatrix.path) or ()
        paths = [path for place in places for path in place.matches()]
        if not any(map(is_imatrix, paths)):
            if recipe.imatrix_text:
                raise SettingsError("`imatrix_text` is for a matrix, but `imatrix` names text.")
            return None
        if len(paths) > 1:
            raise SettingsError(
                f"`imatrix` takes one matrix or any number of texts, not {paths[0].name} and "
                f"{paths[1].name}. `llama-imatrix --in-file` merges matrices."
            )
        if recipe.imatrix_chunks:
            raise SettingsError(f"`imatrix_chunks` is for text, but {paths[0]} is a matrix.")
        return Source(self.runtime, paths[0], paths[0].name)

    @cached_property
    def _text(self) -> Corpus | None:
        """The imatrix text, where the recipe gives it."""
        source = self._recipe.imatrix_text if self._given_matrix else self._recipe.imatrix
        return _as_corpus(source) if source else None

    def _text_key(self, text: Corpus) -> tuple[str, int | None]:
        return text.key, self._recipe.imatrix_chunks

    def _matrix(self) -> ModelFile | None:
        if self._given_matrix:
            return self._given_matrix.file
        if not (text := self._text):
            return None
        folder = self.runtime.cache.folder("imatrix", self._baseline.sha256, self._text_key(text))
        compute = partial(compute_imatrix, self._baseline, text, self._recipe.imatrix_chunks)
        return ModelFile.at(self._cached(folder / "imatrix.gguf", compute))

    def _quantize(self, target: Path) -> None:
        runtime, baseline, mix = self.runtime, self._baseline, self._recipe.mix
        tensors = baseline.header.tensors
        for pattern, _ in mix.tensor_types:
            if not any(re.search(pattern, tensor.name) for tensor in tensors):
                raise SettingsError(
                    f"tensor_types: {pattern!r} matches no tensor of {baseline.label}."
                )
        needed = sum(t.weights for t in tensors) * ((nominal_bits(mix.type) or 16) + 2) // 8
        doing = f"Quantizing {baseline.label} to {mix.type}"
        runtime.cache.require_space(needed, doing)
        runtime.run_model(
            make_quant,
            *(baseline.file, target, mix, self._matrix(), runtime.threads),
            doing=f"{doing} (about {size(needed)} on disk)",
        )

    def _cached(self, target: Path, make: Callable[[Path], None]) -> Path:
        """The file, made anew unless it still has the hash that it was made with."""
        runtime, folder = self.runtime, target.parent

        def is_whole() -> bool:
            made = runtime.cache.recall(folder, str) if target.exists() else None
            return bool(made) and made == Source(runtime, target, self.label).content_hash()

        if not is_whole():
            with runtime.cache.filling(folder):
                if not is_whole():
                    with replacing(target) as new:
                        make(new)
                        made = runtime.run(
                            hash_model, ModelFile.at(new), doing=f"Hashing {self.label}"
                        )
                    runtime.cache.keep(folder, str, made)
        return target

    def _overlaps(self, texts: Sequence[Corpus], corpora: Sequence[Corpus]) -> Iterator[Finding]:
        for text in texts:
            seen = SeenText(text.text)
            for corpus in corpora:
                if (share := seen.share_of(corpus.documents)) > _CHANCE_OVERLAP:
                    yield Finding(
                        OVERLAP,
                        f"{share:.1%} of the corpus {corpus.name} overlaps its imatrix text, "
                        f"{text.name}, so its scores there flatter it. "
                        "`quantcheck corpus` builds texts that are disjoint.",
                    )

    @cached_property
    def _datasets(self) -> list[str]:
        assert self._given_matrix
        runtime, matrix = self.runtime, self._given_matrix
        return runtime.cache.remember(
            runtime.cache.folder("datasets", matrix.content_hash()),
            list[str],
            lambda: runtime.run(imatrix_datasets, matrix.file, doing=f"Reading {matrix.label}"),
        )

    def _trace(self, recorded: str) -> Corpus | None:
        """The text that a matrix names, if it is still there or lies beside the matrix."""
        assert self._recipe.imatrix
        place, name = (self._recipe.imatrix.path or [])[0], PureWindowsPath(recorded).name
        beside = place.matches()[0].parent
        for file in (beside / recorded, place.root / recorded, beside / name):
            with suppress(OSError, CorpusError):
                if file.is_file() and (text := Corpus(name, (file,))).text:
                    return text
        return None


def _as_corpus(source: TextSource) -> Corpus:
    places = [source.python] if source.python else source.path or []
    return source.corpus(", ".join(place.path.name for place in places), source.matches("imatrix"))


def _could_be(recorded: str, file: Path) -> bool:
    """`train/en.txt` is not `test/en.txt`. A Windows path reads both kinds of slash."""
    ending = PureWindowsPath(recorded).parts[-2:]
    return bool(ending) and file.parts[-len(ending) :] == ending
