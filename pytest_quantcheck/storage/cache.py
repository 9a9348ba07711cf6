"""The cache folder: one subfolder per kind of result, and within it one per content key."""

import gzip
import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import h5py
import platformdirs
from filelock import FileLock
from pydantic import TypeAdapter

from pytest_quantcheck.common.errors import StorageError
from pytest_quantcheck.common.files import digest, replacing
from pytest_quantcheck.common.text import size
from pytest_quantcheck.inputs.settings import Settings
from pytest_quantcheck.storage import upkeep
from pytest_quantcheck.storage.segments import Segments

T = TypeVar("T")

# Part of every key. Raise it when the same inputs would give other cached values.
ALGORITHMS = 1
VALUE_FILE = "value.json.gz"  # gzip, for its checksum.
_ADVICE = "Free some space, or choose another folder with --quantcheck-cache."


def default_folder() -> Path:
    return Path(os.environ.get("QUANTCHECK_CACHE") or platformdirs.user_cache_dir("quantcheck"))


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass(frozen=True)
class Cache:
    root: Path
    remembers: bool = True  # Off while only collecting tests, which must write nothing.
    limit: float = math.inf

    @classmethod
    def of(cls, settings: Settings, *, remembers: bool = True) -> Self:
        root = settings.cache.path if settings.cache else default_folder()
        return cls(root, remembers, settings.cache_size)

    @contextmanager
    def in_use(self, *, pruning: bool) -> Iterator[None]:
        """Keep what a run uses from eviction. With `pruning`, apply the limit when it ends."""
        with ExitStack() as stack:
            if self.remembers:
                with suppress(OSError):  # A cache that is read-only loses nothing either.
                    stack.callback(upkeep.take_lease(self.root).release)
                    if pruning:
                        stack.callback(upkeep.prune, self.root, self.limit)
            yield

    def folder(self, kind: str, *key: object) -> Path:
        """An entry's folder, which may not exist yet. Its time says when it was last used."""
        folder = self.root / kind / digest(ALGORITHMS, *key)
        if self.remembers:
            with suppress(OSError):
                os.utime(folder)
        return folder

    def segments(self, kind: str, *key: object, **origin: str) -> Segments:
        segments = Segments(self.folder(kind, *key), {"kind": kind, **origin})
        segments.refresh()
        return segments

    def recall(self, folder: Path, shape: type[T]) -> T | None:
        try:
            value: T = _adapter(shape).validate_json(_unzipped(folder / VALUE_FILE) or b"")
        except ValueError:
            return None
        return value

    def keep(self, folder: Path, shape: type[T], value: T) -> None:
        with replacing(folder / VALUE_FILE) as partial:
            upkeep.mark(folder)
            partial.write_bytes(gzip.compress(_adapter(shape).dump_json(value), compresslevel=1))

    def remember(self, folder: Path, shape: type[T], compute: Callable[[], T]) -> T:
        """The value kept in `folder`, computed if it is absent or damaged."""
        value = self.recall(folder, shape)
        if value is None:
            value = compute()
            if self.remembers:
                with suppress(StorageError):  # The value is right all the same.
                    self.keep(folder, shape, value)
        return value

    @contextmanager
    def filling(self, folder: Path, part: str = "all") -> Iterator[None]:
        """Hold the right to fill an entry, so that runs which share the cache do it once."""
        with ExitStack() as stack:
            try:
                upkeep.mark(folder)
                stack.enter_context(FileLock(folder / f"{part}.lock"))
            except OSError as cause:
                raise StorageError(
                    f"The cache {self.root} cannot be written: {cause.strerror}. "
                    "Choose another folder with --quantcheck-cache."
                ) from None
            yield

    def require_space(self, needed: int, purpose: str) -> None:
        upkeep.prune(self.root, self.limit - needed)
        free = shutil.disk_usage(self.root).free
        if needed > free:
            raise StorageError(
                f"{purpose} needs {size(needed)} in {self.root}, "
                f"where {size(free)} is free. {_ADVICE}"
            )

    def model_of(self, folder: Path) -> str:
        """The model that an entry is about, where it says so."""
        for segment in folder.glob("*.h5"):
            with suppress(OSError, KeyError), h5py.File(segment, locking=False) as file:
                return str(file.attrs["model"].decode())
        return next((path.name for path in folder.glob("*.gguf")), "")

    def drop_damaged(self, folder: Path) -> list[Path]:
        """Read an entry's segments and value, and delete those that fail their checksum."""
        damaged, value = Segments(folder, {}).drop_damaged(), folder / VALUE_FILE
        if value.exists() and _unzipped(value) is None:
            damaged.append(value)
            with suppress(OSError):
                value.unlink()
        return damaged


def _unzipped(path: Path) -> bytes | None:
    try:
        return gzip.decompress(path.read_bytes()) or None
    except (OSError, EOFError, zlib.error):
        return None
