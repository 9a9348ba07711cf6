"""A model under test."""

from collections.abc import Sequence

from pytest_quantcheck.inputs.naming import matches
from pytest_quantcheck.inputs.settings import Settings
from pytest_quantcheck.project.baseline import Baseline
from pytest_quantcheck.project.model import Model
from pytest_quantcheck.project.sources.local import Source


class Quant(Model):
    def __init__(
        self, name: str, type: str | None, source: Source, baseline: Baseline, settings: Settings
    ) -> None:
        super().__init__(name, source, settings.engine)
        self.type, self.baseline = type, baseline
        self.settings = settings  # The project's, with this quant's own laid over them.
        self.configured = True  # False where a marker overrode how it runs.
        self.neighbours: Sequence[Quant] = ()

    @property
    def declared(self) -> bool:
        """Whether the settings name it, so that it may share its file with another model."""
        return self.name in self.settings.quant

    def matches(self, pattern: str) -> bool:
        return matches(pattern, self.name, self.type)

    def accepts(self, key: str) -> bool:
        return any(matches(pattern, key) for pattern in self.settings.accept)

    def under(self, settings: Settings) -> "Quant":
        """This quant under other settings."""
        corpus_only = {"corpus", "chunks", "chunk_tokens"}
        if all(value == getattr(self.settings, k) for k, value in settings if k not in corpus_only):
            return self
        variant = type(self)(self.name, self.type, self.source, self.baseline, settings)
        variant.configured, variant.neighbours = False, self.neighbours
        return variant
