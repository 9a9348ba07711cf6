"""Greedy output, token by token: decoding uses other kernels than scoring a batch does."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_quantcheck.common.files import digest
from pytest_quantcheck.engine.model import LoadedModel
from pytest_quantcheck.inputs.chats import Chat
from pytest_quantcheck.inputs.documents import Document
from pytest_quantcheck.measurements.chunking import scored_runs, text_tools
from pytest_quantcheck.measurements.inference import greedy
from pytest_quantcheck.measurements.scoring import Runnable

OUTPUT = np.dtype([("token", "<i4"), ("ends_turn", "?")])
_ANY_ANSWER = {"role": "assistant", "content": "Yes."}


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int

    @property
    def key(self) -> str:
        return digest(self.prompt, self.max_tokens)


def tokenize_prompts(baseline: Runnable, prompts: Sequence[str], chat: bool) -> list[list[int]]:
    """As chats, each prompt runs up to where the template has the assistant's answer begin."""
    with text_tools(baseline.file) as (tokenizer, template):

        def encode(number: int, prompt: str) -> np.ndarray:
            if not (chat and template):
                return tokenizer.encode(prompt, add_special=True, parse_special=True)
            messages = [{"role": "user", "content": prompt}, _ANY_ANSWER]
            document = Document(f"Prompt {number}", prompt, Chat(messages))
            tokens, answer = next(scored_runs(tokenizer, document, template))
            return tokens[: min(answer, default=len(tokens))]

        return [encode(*numbered).tolist() for numbered in enumerate(prompts, 1)]


def generate_each(
    model: LoadedModel, requests: Iterable[Request], context: int
) -> Iterator[np.ndarray]:
    with model.decoder(context, outputs=1) as decoder:
        for request in requests:
            tokens = greedy(model, decoder, np.array(request.prompt), request.max_tokens)
            yield np.array([(t, model.tokenizer.ends_generation(t)) for t in tokens], OUTPUT)


def shared_tokens(expected: np.ndarray, found: np.ndarray) -> int | None:
    """How many tokens come before `found` leaves `expected`, or None if it never does."""
    length = min(len(expected), len(found))
    differs = expected[:length] != found[:length]
    return int(differs.argmax()) if differs.any() else None
