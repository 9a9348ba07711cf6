"""A model on the Hugging Face Hub, which is downloaded when a result needs it."""

import shutil
import uuid
from pathlib import Path

from pytest_quantcheck.common.errors import ModelError
from pytest_quantcheck.common.text import size
from pytest_quantcheck.inputs import hub
from pytest_quantcheck.inputs.hub import HubFile, HubPath, Listing
from pytest_quantcheck.inputs.model_file import ModelFile, hash_file
from pytest_quantcheck.project.runtime import Runtime
from pytest_quantcheck.project.sources.local import Source
from pytest_quantcheck.storage.upkeep import TEMPORARY


def list_repo(runtime: Runtime, place: HubPath) -> Listing:
    """A commit never changes, so only its listing is cached."""

    def ask() -> Listing:
        return runtime.run(hub.list_repo, place, doing=f"Listing {place.label('')}")

    if not place.is_pinned:
        return ask()
    folder = runtime.cache.folder("listing", place.repo, place.revision)
    return runtime.cache.remember(folder, Listing, ask)


class HubSource(Source):
    is_at_hand = False

    def __init__(
        self, runtime: Runtime, listing: Listing, name: str, parts: list[str], label: str
    ) -> None:
        super().__init__(runtime, Path("hf", listing.commit, listing.repo, name), label)
        self._listing, self.parts = listing, parts
        self._located: Path | ModelError | None = None
        self._own_folder: Path | None = None
        runtime.on_close.callback(self.release)

    @property
    def _files(self) -> list[HubFile]:
        for name in self.parts:
            if name not in self._listing.files:
                raise ModelError(f"{hub.SCHEME}{self._listing.repo} has no file {name}.")
        return [self._listing.files[name] for name in self.parts]

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files)

    @property
    def outline(self) -> ModelFile:
        return ModelFile(tuple(map(Path, self.parts)), ())

    def _version(self) -> object:
        return [(Path(file.name).name, file.content) for file in self._files]

    def locate(self) -> Path:
        if self._located is None:
            try:
                self._located = self._fetch()
            except ModelError as error:
                self._located = error  # Or each of its tests would download it again.
        if isinstance(self._located, ModelError):
            raise self._located
        return self._located

    def release(self) -> None:
        if self._own_folder:
            shutil.rmtree(self._own_folder, ignore_errors=True)
            self._own_folder = self._located = None
            vars(self).pop("_first_seen", None)

    def _fetch(self) -> Path:
        runtime, files = self.runtime, self._files
        where, doing = (self._listing.repo, self._listing.commit), f"Downloading {self.label}"
        paths = runtime.run(hub.find_downloaded, *where, self.parts, doing=doing)
        if paths is None:
            if not runtime.settings.keep_downloads:
                self._own_folder = runtime.cache.folder(TEMPORARY, uuid.uuid4().hex)
                with runtime.cache.filling(self._own_folder):
                    runtime.cache.require_space(self.size, doing)
            paths = [
                runtime.run(
                    hub.download,
                    *(*where, file.name, self._own_folder),
                    doing=f"Downloading {file.name} ({size(file.size)})",
                )
                for file in files
            ]
        for file, path in zip(files, paths, strict=True):
            if file.sha256 and self._hash(path) != file.sha256:
                advice = "Run again." if self._own_folder else f"Delete {path.resolve()}."
                raise ModelError(
                    f"The download of {file.name} from {self._listing.repo} is damaged: "
                    f"its SHA-256 is not the Hub's. {advice}"
                )
        return paths[0]

    def _hash(self, path: Path) -> str:
        runtime, status = self.runtime, path.stat()
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

        def compute() -> str:
            return runtime.run(hash_file, path, doing=f"Verifying {path.name}")

        if self._own_folder:
            return compute()
        return runtime.cache.remember(runtime.cache.folder("hash", str(path), stamp), str, compute)
