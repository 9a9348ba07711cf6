"""From a corpus to passages, from passages to vectors, and how alike two sets of vectors are."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from pytest_quantcheck.common import progress
from pytest_quantcheck.common.errors import CorpusError, ModelError
from pytest_quantcheck.engine.header import Header
from pytest_quantcheck.engine.model import LoadedModel, Pooling
from pytest_quantcheck.engine.tokenizer import Tokenizer
from pytest_quantcheck.inputs.chunks import Chunk
from pytest_quantcheck.inputs.corpus import Corpus
from pytest_quantcheck.measurements.scoring import Runnable

MOST_QUERIES = 2_000  # Finding every passage's neighbors would take quadratic time.

_POOLINGS: dict[object, Pooling] = {1: "mean", 2: "cls", 3: "last"}
_RERANKING = 4
_FEWEST_PASSAGES = 3
_MOST_CHARACTERS_A_TOKEN = 64  # Text beyond this is split without being tokenized first.
_SIMILARITIES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Passage:
    text: str
    tokens: list[int]
    document: int  # The parts of a split text share one.

    @property
    def chunk(self) -> Chunk:
        tokens = np.array(self.tokens, np.int32)
        return Chunk(tokens, np.zeros(len(tokens), bool), self.document)


def is_causal(header: Header) -> bool:
    return header.hyperparameter("attention.causal") is not False


def is_embedder(header: Header) -> bool:
    return _stated_pooling(header) is not None or "bert" in header.architecture


def pooling_of(header: Header, label: str) -> Pooling:
    if header.hyperparameter("pooling_type") == _RERANKING:
        raise ModelError(
            f"{label} is a reranker: it gives scores, not vectors. To compare the vectors that "
            "its scores come from, set `pooling` under [embeddings]."
        )
    return _stated_pooling(header) or ("last" if is_causal(header) else "mean")


def _stated_pooling(header: Header) -> Pooling | None:
    stated = header.hyperparameter("pooling_type")
    return _POOLINGS.get(stated) if isinstance(stated, int) else None


def make_passages(
    baseline: Runnable, corpus: Corpus, window: int, most_chunks: int | None
) -> list[Passage]:
    """Distinct passages of up to `window` tokens: all, or as many as fill `most_chunks` windows."""
    texts = corpus.text.split("\n") if corpus.is_running else corpus.texts
    passages: dict[tuple[int, ...], Passage] = {}
    total = 0
    with baseline.load(vocab_only=True) as model:
        empty = len(model.tokenizer.encode("", add_special=True, parse_special=False))
        for passage in (
            Passage(part, tokens, document)
            for document, text in enumerate(texts)
            for part, tokens in _fitting_parts(model.tokenizer, text, window)
            if len(tokens) > empty
        ):
            if passages.setdefault(tuple(passage.tokens), passage) is passage:
                total += len(passage.tokens)
            if most_chunks and total >= most_chunks * window and len(passages) >= _FEWEST_PASSAGES:
                break
    if len(passages) < _FEWEST_PASSAGES:
        raise CorpusError(
            f"Too little text: the corpus {corpus.name} ({corpus.files[0]}) has {len(passages)} "
            f"distinct lines or documents, and comparing embeddings takes {_FEWEST_PASSAGES}."
        )
    return list(passages.values())


def _fitting_parts(tokenizer: Tokenizer, text: str, window: int) -> Iterator[tuple[str, list[int]]]:
    """The text, or else the parts of its halves. Nothing but white space is lost."""
    progress.report()
    if not (text := text.strip()):
        return
    if len(text) <= window * _MOST_CHARACTERS_A_TOKEN:
        tokens = tokenizer.encode(text, add_special=True, parse_special=False)
        if len(tokens) <= window:
            yield text, tokens.tolist()
            return
    if len(text) == 1:
        raise CorpusError(f"{text!r} alone takes more than {window} tokens. Raise chunk_tokens.")
    start, end = len(text) // 3, 2 * len(text) // 3
    breaks = (re.compile(gap).search(text, start, end) for gap in (r"\n", r"[.!?]\s", r"\s"))
    cut = next((found.end() for found in breaks if found), len(text) // 2)
    for half in (text[:cut], text[cut:]):
        yield from _fitting_parts(tokenizer, half, window)


def embed_chunks(
    model: LoadedModel, chunks: Iterable[Chunk], window: int, pooling: Pooling
) -> Iterator[np.ndarray]:
    with model.embedder(window, pooling) as embed:
        for chunk in chunks:
            yield embed(chunk.tokens)


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Row by row, and 0 for a vector of zeros. float32 is too coarse this near to 1."""

    def dot(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.asarray(np.einsum("ij,ij->i", x, y, dtype=np.float64))

    norms = np.maximum(np.sqrt(dot(a, a) * dot(b, b)), np.finfo(float).tiny)
    return np.asarray(np.clip(dot(a, b) / norms, -1, 1))


def neighbor_count(passages: int, wanted: int) -> int:
    """In a small corpus, `wanted` would be most of the passages, and any two sets would overlap."""
    return max(1, min(wanted, (passages - 1) // 4))


def neighbor_overlaps(a: np.ndarray, b: np.ndarray, count: int) -> np.ndarray:
    """The share of each row's nearest rows in `a` that are so in `b`. NaN if it is no query."""
    queries = np.arange(0, len(a), -(-len(a) // MOST_QUERIES))
    overlaps = np.full(len(a), np.nan)
    step = max(1, _SIMILARITIES_AT_ONCE // len(a))
    for block in np.split(queries, range(step, len(queries), step)):
        both = np.sort(np.hstack([_nearest(vectors, block, count) for vectors in (a, b)]))
        overlaps[block] = (np.diff(both) == 0).sum(axis=1) / count
    return overlaps


def _nearest(vectors: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    similarities = vectors[queries] @ vectors.T
    similarities[np.arange(len(queries)), queries] = -np.inf
    return np.argpartition(similarities, -count, axis=1)[:, -count:]
