"""Files on the Hugging Face Hub. Listing and fetching run in a child process."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pytest_quantcheck.common import progress
from pytest_quantcheck.common.errors import ModelError, QuantcheckError, SettingsError

SCHEME = "hf://"

_PATH = re.compile(
    rf"{SCHEME}([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(.*))?", re.ASCII
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT = 60


@dataclass(frozen=True)
class HubPath:
    repo: str
    revision: str | None
    pattern: str  # A file, a folder or a glob. Empty for the whole repo.

    @classmethod
    def parse(cls, written: str) -> "HubPath":
        if not (match := _PATH.fullmatch(written)):
            raise ValueError(f"expected hf://owner/repo[@revision]/path, not {written!r}")
        return cls(match[1], match[2] and unquote(match[2]), (match[3] or "").strip("/"))

    @property
    def is_pinned(self) -> bool:
        return bool(_COMMIT.fullmatch(self.revision or ""))

    def label(self, name: str) -> str:
        return f"{SCHEME}{self.repo}/{name}".rstrip("/")

    def matches(self, name: str) -> bool:
        """As in `hf download --include`, a `*` reaches into subfolders."""
        patterns = (self.pattern, self.pattern.replace("**/", ""), f"{self.pattern}/*".lstrip("/"))
        return name == self.pattern or any(fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True)
class HubFile:
    name: str
    size: int
    content: str  # Changes whenever the file does.
    sha256: str | None  # The Hub knows that of large files only.


@dataclass(frozen=True)
class Listing:
    repo: str
    commit: str
    files: dict[str, HubFile]


@contextmanager
def _reaching(what: str, error: type[QuantcheckError]) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise error(f'{what} needs an extra: pip install "pytest-quantcheck[hub]"') from None
    except Exception as cause:  # Those of its HTTP client and of Xet share no base.
        detail = " ".join(str(cause).split())[:600]
        raise error(f"{what} cannot be fetched: {detail or type(cause).__name__}") from None


def list_repo(place: HubPath) -> Listing:
    with _reaching(f"{SCHEME}{place.repo}@{place.revision or 'main'}", SettingsError):
        from huggingface_hub import model_info

        info = model_info(
            place.repo, revision=place.revision, files_metadata=True, timeout=_TIMEOUT
        )
        if not (info.sha and _COMMIT.fullmatch(info.sha)):
            raise ValueError("the server names no commit")
    files = {}
    for file in info.siblings or ():
        sha256 = file.lfs.sha256 if file.lfs else None
        content = sha256 or file.blob_id or info.sha
        files[file.rfilename] = HubFile(file.rfilename, file.size or 0, content, sha256)
    return Listing(place.repo, info.sha, files)


def find_downloaded(repo: str, commit: str, names: list[str]) -> list[Path] | None:
    """The files in the user's Hugging Face cache, if all are there."""
    with _reaching(f"{SCHEME}{repo}", ModelError):
        from huggingface_hub import try_to_load_from_cache

        found = [try_to_load_from_cache(repo, name, revision=commit) for name in names]
    paths = [Path(path) for path in found if isinstance(path, str)]
    return paths if len(paths) == len(names) else None


def download(repo: str, commit: str, name: str, folder: Path | None) -> Path:
    """Into `folder`, or without one into the user's Hugging Face cache."""
    with _reaching(f"{SCHEME}{repo}/{name}", ModelError):
        from huggingface_hub import hf_hub_download

        return Path(
            hf_hub_download(repo, name, revision=commit, local_dir=folder, tqdm_class=_reporter())
        )


def _reporter() -> Any:
    """A progress bar that draws nothing, and tells our own."""
    from tqdm import tqdm

    context = copy_context()  # Xet reports from threads of its own.

    class Reporter(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: object, **__: object) -> None:
            context.copy().run(progress.report, self.n / self.total if self.total else None)

    return Reporter
