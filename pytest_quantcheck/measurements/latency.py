"""Timing a model as llama-bench does: random tokens, after a warm-up."""

from dataclasses import dataclass
from time import perf_counter

import numpy as np

from pytest_quantcheck.common import progress
from pytest_quantcheck.engine.model import Decoder
from pytest_quantcheck.inputs.settings import LatencySettings
from pytest_quantcheck.measurements.scoring import Runnable

_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Round:
    """Seconds for the prompt, and for each generated token."""

    prefill: float
    decode: list[float]


def time_rounds(runnable: Runnable, settings: LatencySettings, rounds: int) -> list[Round]:
    """Each round times a prompt, and then generation, both from `depth` tokens of context."""
    depth = settings.depth
    length = depth + max(settings.prompt_tokens, settings.decode_tokens)
    context = max(length, runnable.options.context or 0)
    with runnable.load() as model, model.decoder(context, outputs=1) as decoder:
        tokens = np.random.default_rng(0).integers(model.tokenizer.size, size=length, dtype="i4")
        history, prompt = tokens[:depth], tokens[depth : depth + settings.prompt_tokens]
        singles = list(tokens[depth : depth + settings.decode_tokens, None])
        _time_steps(decoder, history[:0], [prompt])
        _time_steps(decoder, history[:0], singles[:_WARM_UP_TOKENS])
        return [
            Round(
                _time_steps(decoder, history, [prompt])[0], _time_steps(decoder, history, singles)
            )
            for _ in progress.track(range(rounds))
        ]


def _time_steps(decoder: Decoder, history: np.ndarray, steps: list[np.ndarray]) -> list[float]:
    decoder.clear()  # A recurrent model's state cannot be rolled back, so the history is read anew.
    if len(history):
        decoder.feed(history)
    times = []
    for step in steps:
        start = perf_counter()
        decoder.feed(step)
        times.append(perf_counter() - start)
    return times
