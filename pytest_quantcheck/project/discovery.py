"""Finding the model files of a folder, and choosing the baseline among them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from pytest_quantcheck.common.errors import QuantcheckError, SettingsError
from pytest_quantcheck.common.text import size, suggestion
from pytest_quantcheck.engine.header import Header
from pytest_quantcheck.inputs.checkpoint_file import checkpoint_parts
from pytest_quantcheck.inputs.hub import HubPath, Listing
from pytest_quantcheck.inputs.locations import Location, relative
from pytest_quantcheck.inputs.model_file import file_type, first_shard, shard_paths, sidecar_kind
from pytest_quantcheck.inputs.naming import model_name, type_in
from pytest_quantcheck.project.runtime import Runtime
from pytest_quantcheck.project.sources.checkpoint import HubCheckpoint, LocalCheckpoint
from pytest_quantcheck.project.sources.hub import HubSource, list_repo
from pytest_quantcheck.project.sources.local import Source
from pytest_quantcheck.storage.upkeep import MARK

BASELINE_TYPES = ("F32", "BF16", "F16")
_NOT_THE_USERS = ("pyvenv.cfg", MARK)  # Signs of folders that hold no models of theirs.
_SIDECAR_NAMES = {"mmproj": "projector", "imatrix.gguf": "imatrix"}


class Finder:
    """Gives one source per model, however many times and ways it is named."""

    def __init__(self, runtime: Runtime, root: Path) -> None:
        self._runtime, self._root = runtime, root
        self._sources: dict[Path, Source] = {}
        self._listings: dict[tuple[str, str | None], Listing] = {}

    def everything(self) -> list[Source]:
        return self._distinct(self._walk(self._root))

    def matching(self, location: Location, setting: str) -> list[Source]:
        # Where a folder holds both, its checkpoint is the baseline and its GGUFs are the quants.
        checkpoints = self._checkpoints(location)
        if checkpoints and setting == "baseline":
            return checkpoints
        try:
            return self._ggufs(location, setting)
        except SettingsError:
            if checkpoints:
                return checkpoints
            raise

    def _checkpoints(self, location: Location) -> list[Source]:
        runtime, found = self._runtime, list[Source]()
        if place := location.hub:
            listing, folder = self._listing(place), f"{place.pattern}/".lstrip("/")
            inside = (n.removeprefix(folder) for n in listing.files if n.startswith(folder))
            if parts := [folder + part for part in checkpoint_parts(inside)]:
                label = place.label(place.pattern)
                found.append(HubCheckpoint(runtime, listing, place.pattern, parts, label))
        else:
            for path in location.matches():
                if parts := checkpoint_parts(file.name for file in path.glob("*")):
                    found.append(LocalCheckpoint(runtime, path, parts, relative(path, self._root)))
        return [self._sources.setdefault(source.path, source) for source in found]

    def _ggufs(self, location: Location, setting: str) -> list[Source]:
        if place := location.hub:
            return self._on_hub(place, f"{setting}: no GGUF file matches {location.written}.")
        paths = location.matches()
        if location.is_glob:
            paths = [path for path in paths if _is_gguf(path) or path.is_dir()]
        found = self._distinct(f for p in paths for f in (self._walk(p) if p.is_dir() else [p]))
        if not found:
            raise SettingsError(f"{setting}: no GGUF file matches {location.path}.")
        return found

    def one(self, location: Location, setting: str) -> Source:
        found = self.matching(location, setting)
        if len(found) > 1:
            found = [source for source in found if not sidecar(source)]
        if len(found) != 1:
            matched = _labels(found) or "none"
            raise SettingsError(f"{setting}: {location.written} must be one model, not {matched}.")
        return found[0]

    def _listing(self, place: HubPath) -> Listing:
        if (key := (place.repo, place.revision)) not in self._listings:
            self._listings[key] = list_repo(self._runtime, place)
        return self._listings[key]

    def _on_hub(self, place: HubPath, if_none: str) -> list[Source]:
        listing = self._listing(place)
        models = [name for name in sorted(listing.files) if _is_gguf(Path(name))]
        names = [place.pattern] if place.pattern in listing.files else filter(place.matches, models)
        found = []
        for first in dict.fromkeys(first_shard(Path(name)) for name in names):
            parts = [shard.as_posix() for shard in shard_paths(first)]
            source = HubSource(self._runtime, listing, parts[0], parts, place.label(parts[0]))
            found.append(self._sources.setdefault(source.path, source))
        if not found:
            raise SettingsError(f"{if_none} {suggestion(place.pattern, models) if models else ''}")
        return found

    def _distinct(self, paths: Iterable[Path]) -> list[Source]:
        firsts = dict.fromkeys(map(first_shard, paths))
        for path in firsts.keys() - self._sources.keys():
            self._sources[path] = Source(self._runtime, path, relative(path, self._root))
        return [self._sources[path] for path in firsts]

    def _walk(self, top: Path) -> Iterator[Path]:
        seen = {top.resolve(), self._runtime.cache.root.resolve()}
        for parent, folders, files in os.walk(top, followlinks=True):
            yield from (path for name in sorted(files) if _is_gguf(path := Path(parent, name)))
            candidates, folders[:] = sorted(folders), []
            for folder in (Path(parent, name) for name in candidates):
                marked = any(os.path.exists(folder / sign) for sign in _NOT_THE_USERS)  # noqa: PTH110
                hidden = marked or folder.name.startswith(".")
                if not hidden and folder.resolve() not in seen:
                    seen.add(folder.resolve())
                    folders.append(folder.name)


def _is_gguf(path: Path) -> bool:
    # macOS leaves `._` files beside each real one on foreign disks.
    return path.suffix.lower() == ".gguf" and not path.name.startswith("._")


def _labels(sources: Iterable[Source]) -> str:
    return ", ".join(source.label for source in sources)


def _header(source: Source) -> Header | None:
    """An unreadable file stays a quant, and its own tests say what is wrong with it."""
    with suppress(QuantcheckError):
        return source.header if source.is_at_hand else None
    return None


def sidecar(source: Source) -> str | None:
    if header := _header(source):
        return sidecar_kind(header)
    name = source.path.name.lower()
    by_name = (kind for sign, kind in _SIDECAR_NAMES.items() if sign in name)
    return next(by_name, None) if "mmproj" in name or not type_in(name) else None


def type_of(source: Source) -> str | None:
    """The type in the file's name, or else in its header."""
    if named := type_in(source.path.name):
        return named
    header = _header(source)
    return file_type(header) if header else None


def choose_baseline(models: Sequence[Source], folder: Path) -> Source:
    if not models:
        raise SettingsError(
            f"There is no GGUF model in {folder} or its subfolders. Run in your models' folder, "
            'or set baseline = "path/to/model-BF16.gguf" and quants = "path/to/*.gguf" in '
            "quantcheck.toml."
        )
    for wanted in BASELINE_TYPES:
        typed = [source for source in models if type_of(source) == wanted]
        candidates = [source for source in typed if type_in(source.path.name)] or typed
        if candidates:
            _require_one_model(candidates, models)
            _require_room(candidates[0], models)
            return candidates[0]
    raise SettingsError(
        f"No F32, BF16 or F16 file is among {_labels(models)}, so the baseline must be named. "
        f"{_proposal(max(models, key=_size))} to compare the others with the largest."
    )


def _proposal(baseline: Source) -> str:
    return f'Set baseline = "{baseline.label}" in quantcheck.toml, or pass --quantcheck-baseline,'


def _size(source: Source) -> int:
    with suppress(QuantcheckError):
        return source.size if _header(source) or not source.is_at_hand else 0
    return 0


def _require_one_model(candidates: Sequence[Source], models: Sequence[Source]) -> None:
    def shape(source: Source) -> object:
        header = _header(source)
        keys = ("block_count", "embedding_length")
        return header and (header.architecture, *map(header.hyperparameter, keys))

    baseline = candidates[0]
    name = model_name(baseline.path.name)
    # A file with the baseline's name and another shape is a broken quant, not another model.
    others = [
        source
        for source in models
        if source is not baseline
        and (
            source in candidates
            or (
                model_name(source.path.name) != name
                and None not in (shape(source), shape(baseline))
                and shape(source) != shape(baseline)
            )
        )
    ]
    if others:
        folder = baseline.label.removesuffix(baseline.path.name)
        glob = f"{folder}{baseline.path.name[: len(name)]}*.gguf"
        raise SettingsError(
            f"This folder holds several models, or several possible baselines: {baseline.label} "
            f"and {_labels(others)}. {_proposal(baseline)} and likewise "
            f'quants = "{glob}".'
        )


def _require_room(baseline: Source, models: Sequence[Source]) -> None:
    memory = psutil.virtual_memory().total
    if _size(baseline) <= memory:
        return
    memory += baseline.runtime.build.gpu_memory
    if _size(baseline) > memory:
        fitting = [source for source in models if 0 < _size(source) <= memory]
        largest = max(fitting, key=_size, default=baseline)
        raise SettingsError(
            f"The baseline {baseline.label} takes {size(baseline.size)}, more than the "
            f"{size(memory)} of memory here. {_proposal(largest)} "
            "or name the large file to run it slowly from disk, or name a reference that "
            "`quantcheck reference export` wrote on a larger machine."
        )
