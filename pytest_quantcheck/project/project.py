"""A model repo: its baseline, quants and corpora. Opening one reads file headers and no more."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from pytest_quantcheck.common.errors import QuantcheckError, SettingsError
from pytest_quantcheck.common.text import suggestion
from pytest_quantcheck.engine.options import EngineOptions
from pytest_quantcheck.inputs.corpus import Corpus, pick_corpora
from pytest_quantcheck.inputs.naming import matches, short_name, stem, type_in, unique_names
from pytest_quantcheck.inputs.settings import Settings
from pytest_quantcheck.inputs.settings_file import Configuration, configure
from pytest_quantcheck.project.baseline import Baseline
from pytest_quantcheck.project.calibration import CalibrationData
from pytest_quantcheck.project.discovery import (
    BASELINE_TYPES,
    Finder,
    choose_baseline,
    sidecar,
    type_of,
)
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.project.runtime import Runtime
from pytest_quantcheck.project.sources.checkpoint import CheckpointSource
from pytest_quantcheck.project.sources.local import Source
from pytest_quantcheck.project.sources.recipe import RecipeSource
from pytest_quantcheck.project.stand_ins.checkpoint import CheckpointBaseline, CheckpointQuant
from pytest_quantcheck.project.stand_ins.exported import ExportedBaseline, is_export


class Project:
    def __init__(self, configuration: Configuration, runtime: Runtime) -> None:
        self.configuration, self.runtime = configuration, runtime
        self.root, self.settings = configuration.root, configuration.settings
        self.other_files: dict[str, str] = {}
        self._finder = Finder(runtime, self.root)
        models = self._without_sidecars(self._listed(self.settings))
        self.baseline = self._open_baseline(models)
        self.settings = self.baseline.settings_for(self.settings)
        self._corpora = {c.name: c for c in self.baseline.corpora(self.settings.corpus)}
        self.corpora = self.calibration(self.settings)
        self.quants = self._open_quants(models)
        for quant in self.quants.values():
            quant.neighbours = [other for other in self.quants.values() if other is not quant]
        # No quant is larger than a baseline that runs here.
        for model in (self.baseline, *(self.quants.values() if self.baseline.stands_in else ())):
            with suppress(QuantcheckError):
                runtime.largest_model = max(runtime.largest_model, model.source.loaded_size)

    @classmethod
    def open(cls, folder: str | Path = ".", **settings: object) -> Self:
        """Open the project in `folder`. Keywords override its settings, as flags do."""
        configuration = configure(Path(folder).absolute(), None, settings)
        return cls(configuration, Runtime(configuration.settings))

    def close(self) -> None:
        for model in (self.baseline, *self.quants.values()):
            model.unload()
        self.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_narrowed(self) -> bool:
        """Whether a flag chose the quants, so that this run may cover only some."""
        return self.settings.quants != self.configuration.without_flags.quants

    def select(self, patterns: Sequence[str], where: str) -> list[Quant]:
        """The quants that any pattern matches. Each must match a configured one."""
        for pattern in patterns:
            is_here = any(quant.matches(pattern) for quant in self.quants.values())
            if not (is_here or self._is_elsewhere(pattern)):
                raise SettingsError(
                    f"{where}: {pattern!r} matches no quant. {suggestion(pattern, self.quants)}"
                )
        return [q for q in self.quants.values() if not patterns or any(map(q.matches, patterns))]

    def calibration(self, settings: Settings) -> dict[str, CalibrationData]:
        """The corpora under the project's settings or a marker's, which may pick them by name."""
        corpora: list[Corpus] = list(self._corpora.values())
        if settings.corpus != self.settings.corpus:
            corpora = pick_corpora(settings.corpus, self._corpora)
        protocol = (settings.chunk_tokens, settings.chunks)
        usual = protocol == (self.settings.chunk_tokens, self.settings.chunks)
        for corpus in corpora:
            self.baseline.require(corpus, *protocol)
        return {
            corpus.name: CalibrationData(
                self.baseline, corpus, *protocol, usual and corpus in self._corpora.values()
            )
            for corpus in corpora
        }

    def _listed(self, settings: Settings) -> list[Source]:
        if settings.quants is not None:
            found = (s for place in settings.quants for s in self._finder.matching(place, "quants"))
            return list(dict.fromkeys(found))
        return [] if settings.baseline and settings.quant else self._finder.everything()

    def _without_sidecars(self, sources: Sequence[Source]) -> list[Source]:
        kinds = {source: sidecar(source) for source in sources}
        self.other_files |= {source.label: kind for source, kind in kinds.items() if kind}
        return [source for source in sources if not kinds[source]]

    def _open_baseline(self, models: Sequence[Source]) -> Baseline:
        settings = self.settings
        if settings.baseline:
            source = self._finder.one(settings.baseline, "baseline")
        else:
            everything = models if settings.quants is None else self._finder.everything()
            nearby = [s for s in dict.fromkeys([*models, *everything]) if not sidecar(s)]
            listed = any(type_of(source) in BASELINE_TYPES for source in models)
            source = choose_baseline(models if listed else nearby, self.root)
        shared = settings.engine.model_dump(include={"threads", "gpu_layers"})
        engine = EngineOptions(**shared).overridden_by(settings.baseline_engine)
        # Merely collecting tests downloads nothing.
        if is_export(source) and (source.is_at_hand or self.runtime.cache.remembers):
            return ExportedBaseline(source, engine)
        if isinstance(source, CheckpointSource):
            return CheckpointBaseline(source.path.name, source, engine)
        return Baseline(short_name(source.path.name) or stem(source.path.name), source, engine)

    def _open_quants(self, models: Sequence[Source]) -> dict[str, Quant]:
        settings, baseline = self.settings, self.baseline
        declared = {}
        for name, entry in settings.quant.items():
            if entry.file:
                source = self._finder.one(entry.file, f"quant.{name}.file")
            elif baseline.stands_in:
                raise SettingsError(
                    f"quant.{name}: a recipe is quantized from the baseline, "
                    f"and {baseline.source.label} is not a GGUF model."
                )
            else:
                source = RecipeSource(baseline.source, entry)
            own = {
                "engine": settings.engine.overridden_by(entry.engine),
                "accept": [*settings.accept, *entry.accept],
            }
            declared[name] = self._quant(name, source, settings.model_copy(update=own))
        # A declared quant with a file's own name is that file, under its own settings.
        claimed = [q.source for n, q in declared.items() if n == short_name(q.source.path.name)]
        files = {
            str(source.path): source
            for source in models
            if source is not baseline.source and source not in claimed
        }
        names = unique_names({key: _as_file(source) for key, source in files.items()}, declared)
        found = {
            names[key]: self._quant(names[key], source, settings) for key, source in files.items()
        }
        if settings.quants is None and settings.baseline and declared:
            used = {baseline.source, *(quant.source for quant in declared.values())}
            unused = (source for source in self._finder.everything() if source not in used)
            self.other_files |= {source.label: "not listed in `quants`" for source in unused}
        return dict(sorted(found.items())) | declared

    def _quant(self, name: str, source: Source, settings: Settings) -> Quant:
        is_checkpoint = isinstance(source, CheckpointSource)
        if is_checkpoint and not isinstance(self.baseline, CheckpointBaseline):
            raise SettingsError(
                f"{source.label} is a checkpoint, so `baseline` must be a checkpoint too."
            )
        kind = CheckpointQuant if is_checkpoint else Quant
        return kind(name, type_of(source), source, self.baseline.facing(source), settings)

    def _is_elsewhere(self, pattern: str) -> bool:
        """Whether it names a configured quant that a flag left out, whose file may be absent."""
        if self.is_narrowed and self.configuration.without_flags.quants and type_in(pattern):
            return True
        return any(matches(pattern, name) for name in self._names_left_out)

    @cached_property
    def _names_left_out(self) -> list[str]:
        """Names and types of quants that the settings have and a flag left out of this run."""
        written, labels = self.configuration.without_flags, {}
        if not self.is_narrowed:
            return []
        with suppress(SettingsError):  # A job of a CI matrix may hold only its own file.
            labels = {str(source.path): _as_file(source) for source in self._listed(written)}
        types = [*map(type_in, labels.values()), *(entry.type for entry in written.quant.values())]
        return [*unique_names(labels).values(), *written.quant, *filter(None, types)]


def _as_file(source: Source) -> str:
    """A quant's name leaves out its file's suffix, and the `.5` of a folder `v1.5` is none."""
    return source.label + (".folder" if isinstance(source, CheckpointSource) else "")
