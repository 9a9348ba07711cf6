"""A model's own methods, for tests that talk to it. The model stays loaded between calls."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from pytest_quantcheck.common.errors import ModelError
from pytest_quantcheck.common.text import quoted
from pytest_quantcheck.engine.model import Decoder, LoadedModel, Pooling
from pytest_quantcheck.measurements.scoring import Runnable


@cache
def _loaded(runnable: Runnable) -> LoadedModel:
    return runnable.load()


def _prompt_tokens(model: LoadedModel, prompt: str | Sequence[int]) -> np.ndarray:
    if isinstance(prompt, str):
        tokens = model.tokenizer.encode(prompt, add_special=True, parse_special=True)
    else:
        tokens = np.asarray(prompt, np.int32)
    if not len(tokens):
        raise ModelError(f"{model.path} was given an empty prompt.")
    return tokens


def logits(runnable: Runnable, prompt: str | Sequence[int]) -> np.ndarray:
    model = _loaded(runnable)
    tokens = _prompt_tokens(model, prompt)
    with model.decoder(len(tokens)) as decoder:
        blocks = decoder.blocks(tokens, np.ones(len(tokens), bool))
        return np.concatenate([block.copy() for block in blocks])


def generate(runnable: Runnable, prompt: str | Sequence[int], max_tokens: int) -> str:
    model = _loaded(runnable)
    tokens = _prompt_tokens(model, prompt)
    with model.decoder(len(tokens) + max_tokens, outputs=1) as decoder:
        generated = greedy(model, decoder, tokens, max_tokens)
    text = (model.tokenizer.piece(t) for t in generated if not model.tokenizer.ends_generation(t))
    return b"".join(text).decode(errors="replace")


def embed(runnable: Runnable, texts: Sequence[str], pooling: Pooling, context: int) -> np.ndarray:
    model = _loaded(runnable)
    inputs = [_prompt_tokens(model, text) for text in texts]
    for text, tokens in zip(texts, inputs, strict=True):
        if len(tokens) > context:
            raise ModelError(
                f"{model.path} reads {context:,} tokens at most, and this text has "
                f"{len(tokens):,}: {quoted(text)}. Split it: no text is cut silently."
            )
    with model.embedder(max(map(len, inputs)), pooling) as vector_of:
        return np.stack(list(map(vector_of, inputs)))


def greedy(model: LoadedModel, decoder: Decoder, prompt: np.ndarray, max_tokens: int) -> list[int]:
    """The likeliest tokens, one by one, up to and including one that ends the turn."""
    decoder.clear()
    generated: list[int] = []
    while len(generated) < max_tokens:
        row = decoder.feed(np.array(generated[-1:]) if generated else prompt)
        generated.append(int(row.argmax()))
        if not np.isfinite(row[generated[-1]]):
            raise ModelError(f"{model.path} gives NaN or infinite logits while generating.")
        if model.tokenizer.ends_generation(generated[-1]):
            break
    return generated
