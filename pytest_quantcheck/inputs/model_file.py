"""A GGUF model on disk, in one file or several, and what can be wrong with it as a file."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from pytest_quantcheck.common import progress
from pytest_quantcheck.common.errors import ModelError
from pytest_quantcheck.engine.header import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    Header,
    read_header,
    require_at_most,
)
from pytest_quantcheck.engine.quantize import FILE_TYPES
from pytest_quantcheck.inputs.naming import SHARD

MAX_SHARDS = 2_000
_MAGIC = re.compile(rb"GGUF[\2\3]\0\0\0")
_LARGEST_ALIGNMENT = 1 << 16
_SIDECARS = {"mmproj": "projector", "projector": "projector", "clip": "projector"}
_SIDECARS |= {"clip-vision": "projector", "imatrix": "imatrix", "adapter": "adapter"}
_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`.",
    b"/annex/objects/": "is a git-annex pointer, not the model. Run `git annex get`.",
    b"{": "is JSON, perhaps a server's error message, not a model. Download it again.",
    b"<": "is a web page, not a model. Download it again, from the direct link.",
    b"\0\0\0\0": "starts with zeros: it was never finished. Download or quantize it again.",
}


@dataclass(frozen=True)
class Stamp:
    """Changes whenever the file does, so that its hash need not be taken again."""

    inode: int
    size: int
    modified: int
    changed: int


@dataclass(frozen=True)
class ModelFile:
    shards: tuple[Path, ...]
    stamps: tuple[Stamp, ...]

    @classmethod
    def at(cls, path: Path) -> "ModelFile":
        shards = shard_paths(path)
        return cls(shards, tuple(_stamp(shard, len(shards)) for shard in shards))

    @property
    def path(self) -> Path:
        return self.shards[0]

    @property
    def size(self) -> int:
        return sum(stamp.size for stamp in self.stamps)

    def require_unchanged(self) -> None:
        """Results are kept under the hash of the file as it was first seen."""
        if ModelFile.at(self.path) != self:
            raise ModelError(f"{self.path} changed while it was being checked. Run again.")


def first_shard(path: Path) -> Path:
    return path.with_name(SHARD.sub(r"-00001-of-\2", path.name))


def shard_paths(path: Path) -> tuple[Path, ...]:
    match = SHARD.search(path.name)
    if not match:
        return (path,)
    if not 1 <= int(match[2]) <= MAX_SHARDS:
        raise ModelError(f"{path} names {int(match[2]):,} shards; the limit is {MAX_SHARDS:,}.")
    return tuple(
        path.with_name(SHARD.sub(rf"-{number:05}-of-\2", path.name))
        for number in range(1, int(match[2]) + 1)
    )


def _stamp(path: Path, shards: int) -> Stamp:
    try:
        status = path.stat()
    except FileNotFoundError:
        if shards > 1:
            raise ModelError(
                f"The shard {path} is missing. Put all {shards} shards in one folder, "
                "without joining them."
            ) from None
        link = " It is a link to a file that is gone." if path.is_symlink() else ""
        raise ModelError(f"{path} does not exist.{link}") from None
    except OSError as cause:
        raise ModelError(f"{path} cannot be read: {cause.strerror}.") from None
    if not path.is_file():
        raise ModelError(f"{path} is not a file.")
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def hash_file(path: Path, done: int = 0, total: int | None = None) -> str:
    """`done` and `total` are bytes, for progress, where it is one file of several."""
    hasher, block, total = hashlib.sha256(), bytearray(1 << 20), total or path.stat().st_size
    with path.open("rb", buffering=0) as stream:
        while count := stream.readinto(block):
            hasher.update(memoryview(block)[:count])
            done += count
            progress.report(done / total)
    return hasher.hexdigest()


def hash_model(file: ModelFile) -> str:
    """The file's SHA-256. That of a split model is the hash of its shards' hashes."""
    starts = accumulate((stamp.size for stamp in file.stamps), initial=0)
    hashes = [hash_file(s, done, file.size) for s, done in zip(file.shards, starts, strict=False)]
    file.require_unchanged()
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def describe(file: ModelFile) -> Header:
    """The first shard's metadata with the tensors of all, once the files prove whole."""
    headers = [_read_shard(file, number) for number in range(len(file.shards))]
    tensors = tuple(tensor for header in headers for tensor in header.tensors)
    require_at_most(MAX_TENSORS, len(tensors), "tensors", file.path)
    _require_one_set(file, headers)
    file.require_unchanged()
    return replace(headers[0], tensors=tensors)


def _read_shard(file: ModelFile, number: int) -> Header:
    path, size = file.shards[number], file.stamps[number].size
    start = _read_at(path, 0, 32)
    if not start.startswith(b"GGUF"):
        causes = (cause for sign, cause in _IMPOSTORS.items() if start.lstrip().startswith(sign))
        other = "is not a GGUF file." if size >= 4 else "is empty or truncated. Download it again."
        raise ModelError(f"{path} {next(causes, other)}")
    header = read_header(path, number)
    end = max((tensor.offset + tensor.size for tensor in header.tensors), default=0)
    if size < end:
        raise ModelError(
            f"{path} is truncated: it has {size:,} of its {end:,} bytes. Download or copy it again."
        )
    count = header.metadata.get("split.count")
    lone_shard = isinstance(count, int) and count > 1 and len(file.shards) == 1
    # A first shard may hold no tensors, and then only a search of it finds where the next begins.
    beyond = (end, _LARGEST_ALIGNMENT) if end else (4, MAX_HEADER_BYTES if lone_shard else 0)
    if _MAGIC.search(_read_at(path, *beyond)):
        raise ModelError(
            f"{path} is several GGUF files joined with `cat`, and llama.cpp reads only the first. "
            "Keep shards apart, or join them with `llama-gguf-split --merge`."
        )
    if lone_shard:
        raise ModelError(
            f"{path} is one shard of {count}, and the others are missing. "
            f"Keep them together, under names that end in -00001-of-{count:05}.gguf and so on."
        )
    return header


def _read_at(path: Path, offset: int, count: int) -> bytes:
    try:
        with path.open("rb") as stream:
            stream.seek(offset)
            return stream.read(count)
    except OSError as cause:
        raise ModelError(f"{path} cannot be read: {cause.strerror}.") from None


def _require_one_set(file: ModelFile, headers: Sequence[Header]) -> None:
    if len(headers) == 1:
        return
    advice = "Download all shards again from one source."
    total = headers[0].metadata.get("split.tensors.count")
    seen: set[str] = set()
    for number, (path, header) in enumerate(zip(file.shards, headers, strict=True)):
        stated = [header.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        names = {tensor.name for tensor in header.tensors}
        if stated != [number, len(headers), total] or names & seen:
            raise ModelError(f"{path} is a foreign shard, from another split or place. {advice}")
        seen |= names
    if len(seen) != total:
        raise ModelError(
            f"The shards of {file.path} hold {len(seen)} tensors where they should hold {total}: "
            f"one is a foreign shard. {advice}"
        )


def file_type(header: Header) -> str | None:
    """The quant type that the file says it has."""
    stated = header.metadata.get("general.file_type")
    return next((name for name, value in FILE_TYPES.items() if value == stated), None)


def sidecar_kind(header: Header) -> str | None:
    """What the file is, if it goes with a model and is not one."""
    kind = str(header.metadata.get("general.type"))
    return _SIDECARS.get(kind) or _SIDECARS.get(header.architecture)


def tensor_types(header: Header) -> dict[str, float]:
    """The share of weights stored in each type, largest first."""
    counts: Counter[str] = Counter()
    for tensor in header.tensors:
        counts[tensor.type] += tensor.weights
    total = max(counts.total(), 1)
    return {name: count / total for name, count in counts.most_common()}


def bits_per_weight(header: Header) -> float:
    weights = sum(tensor.weights for tensor in header.tensors)
    return 8 * sum(tensor.size for tensor in header.tensors) / max(weights, 1)
