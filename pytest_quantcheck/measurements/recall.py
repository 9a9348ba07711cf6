"""Lists of random words, and how much of each a model can repeat."""

import math
import random
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pytest_quantcheck.common.errors import ModelError, SettingsError
from pytest_quantcheck.engine.model import LoadedModel
from pytest_quantcheck.engine.tokenizer import Tokenizer
from pytest_quantcheck.inputs.chunks import Chunk
from pytest_quantcheck.inputs.settings import RecallSettings
from pytest_quantcheck.measurements.scoring import Runnable

WORDS = Path(__file__).with_name("recall-words.txt").read_text(encoding="utf-8").split()
_PROMPT = "Here is a list of words: {}\n\nHere is the same list again, word for word:"
_SHORTEST = 32
_LEAST_STEP = 1.25  # A length this near the longest would say nothing new.


@dataclass(frozen=True)
class WordList:
    words: int
    tokens: list[int]
    repeat_from: int  # Where the second copy starts.

    @property
    def chunk(self) -> Chunk:
        scored = np.zeros(len(self.tokens), bool)
        scored[self.repeat_from - 1 : -1] = True
        return Chunk(np.array(self.tokens, np.int32), scored, self.words)


def make_lists(baseline: Runnable, settings: RecallSettings, context: int) -> list[WordList]:
    """The whole sweep, shortest first. Every list fits the context, with its repetition."""
    with baseline.load(vocab_only=True) as model:

        def lists(words: int) -> list[WordList]:
            count = math.ceil(settings.words_per_length / words)
            return [_list(model.tokenizer, words, f"{settings.seed}/{n}") for n in range(count)]

        def overflows(words: int) -> bool:
            return 2 * words > context or any(len(one.tokens) > context for one in lists(words))

        lengths = sorted(set(settings.words)) or _sweep(
            bisect_left(range(1, context), True, key=overflows)
        )
        if too_long := next(filter(overflows, lengths), None):
            raise SettingsError(
                f"recall: a list of {too_long:,} words and its repetition do not fit a context of "
                f"{context:,} tokens. Raise `context` under [engine], or lower `words`."
            )
        return [one for words in lengths for one in lists(words)]


def _sweep(longest: int) -> Sequence[int]:
    doubling = (_SHORTEST << step for step in range(longest.bit_length()))
    return [*(words for words in doubling if words * _LEAST_STEP <= longest), max(longest, 4)]


def _list(tokenizer: Tokenizer, words: int, seed: str) -> WordList:
    listed = " ".join(random.Random(seed).choices(WORDS, k=words))
    prompt = _PROMPT.format(listed)
    start = [tokenizer.bos] if tokenizer.adds_bos else []
    head, whole = (
        start + tokenizer.encode(text, add_special=False, parse_special=False).tolist()
        for text in (prompt, f"{prompt} {listed}")
    )
    return WordList(words, whole, len(head))


def repeat_lists(model: LoadedModel, chunks: Iterable[Chunk], context: int) -> Iterator[np.ndarray]:
    """Whether each token of the repetition is the likeliest, given the right ones before it."""

    def likeliest(logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits.max(axis=1)).all():
            raise ModelError(f"{model.path} gives NaN or infinite logits on a list of words.")
        return np.asarray(logits.argmax(axis=1))

    with model.decoder(context) as decoder:
        for chunk in chunks:
            blocks = decoder.blocks(chunk.tokens, chunk.scored)
            yield np.concatenate(list(map(likeliest, blocks))) == chunk.targets
