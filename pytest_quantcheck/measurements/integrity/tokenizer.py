"""The tokenizer, against the baseline's.

Scoring gives both models the baseline's tokens, so KLD cannot see a fault here.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

from pytest_quantcheck.common.files import digest
from pytest_quantcheck.common.text import counted, quoted
from pytest_quantcheck.engine.header import Header
from pytest_quantcheck.engine.model import LoadedModel
from pytest_quantcheck.engine.options import EngineOptions
from pytest_quantcheck.inputs.model_file import ModelFile
from pytest_quantcheck.measurements.integrity.finding import Finding
from pytest_quantcheck.measurements.integrity.metadata import changed

TOKENS = "tokenizer.ggml.tokens"

_PREFIX = "tokenizer.ggml."
_TYPES = f"{_PREFIX}token_type"
_UNUSED_BY_INFERENCE = f"{_PREFIX}padding_token_id"
# Losing one of these is a fault even if no probe shows it.
_ESSENTIAL = {
    _PREFIX + name for name in ("model", "pre", "merges", "eom_token_id", "suppress_tokens")
}
_MOST_SPECIAL_PROBES = 300
_SHOWN_TOKENS = 6

PROBES = (
    "Hello world",
    " leading space, trailing space ",
    "In 1920, 1000 men paid $12,345.678 or 20000.",
    "1 12 123 1234 12345 1234567890",
    "a  b   c    d\te\t\tf",
    "it's.\nx\n\ny\n\n\n  z\r\n",
    "I'M SURE they'Ll say we've don't",
    "camelCase snake_case HTTPServer x86_64",
    "    def f(x):\n        return {'a': [x**2]};;\n",
    "wait... what?! (--yes--) ///path/to",
    "naïve café Straße İstanbul e\u0301",
    "Привет, мир. Γειά σου",  # noqa: RUF001
    "我们在2024年去了東京。こんにちは、안녕하세요",
    "مرحبا ١٢٣ नमस्ते สวัสดี",
    "🙂🙂 👩\u200d🚀 ❤\ufe0f 🇯🇵",
    "\u00a0\u2003\u3000",
)


@dataclass(frozen=True)
class Vocabulary:
    texts: list[str]  # Each token's bytes, as Latin-1.
    in_effect: dict[str, int]  # What llama.cpp takes for these keys, whether or not they are set.
    probes: dict[str, list[int]]
    controls: list[int]

    @cached_property
    def pieces(self) -> list[bytes]:
        return [text.encode("latin-1") for text in self.texts]

    def show(self, token: int) -> str:
        known = 0 <= token < len(self.texts)
        return repr(self.pieces[token].decode(errors="backslashreplace")) if known else "no token"


def read_vocabulary(file: ModelFile) -> Vocabulary:
    with LoadedModel(file.path, EngineOptions(), vocab_only=True) as model:
        tokenizer = model.tokenizer
        pieces = [tokenizer.piece(token) for token in range(tokenizer.size)]
        controls = [token for token in range(tokenizer.size) if tokenizer.is_control(token)]
        special = [pieces[token] for token in controls[:_MOST_SPECIAL_PROBES]]
        probes = [f"a{piece.decode(errors='ignore')} b" for piece in special]
        in_effect = {
            "add_bos_token": tokenizer.adds_bos,
            "add_eos_token": tokenizer.adds_eos,
            "bos_token_id": tokenizer.bos,
            "eos_token_id": tokenizer.eos,
            "eot_token_id": tokenizer.eot,
        }
        vocabulary = Vocabulary(
            [piece.decode("latin-1") for piece in pieces],
            {_PREFIX + key: int(value) for key, value in in_effect.items()},
            _encode_each(model, [*PROBES, *probes]),
            controls,
        )
    file.require_unchanged()
    return vocabulary


def tokenize_each(file: ModelFile, texts: Sequence[str]) -> dict[str, list[int]]:
    with LoadedModel(file.path, EngineOptions(), vocab_only=True) as model:
        return _encode_each(model, texts)


def _encode_each(model: LoadedModel, texts: Sequence[str]) -> dict[str, list[int]]:
    encode = model.tokenizer.encode
    return {text: encode(text, add_special=True, parse_special=True).tolist() for text in texts}


def tokenizer_metadata(header: Header) -> dict[str, Any]:
    stated = {key: value for key, value in header.metadata.items() if key.startswith(_PREFIX)}
    stated.pop(_UNUSED_BY_INFERENCE, None)
    if stated.get(f"{_PREFIX}pre") == "default":  # What its absence means.
        del stated[f"{_PREFIX}pre"]
    return stated


def tokenizer_hash(header: Header) -> str:
    return digest(tokenizer_metadata(header))


@dataclass(frozen=True)
class Side:
    """One model's part in a comparison of tokenizers."""

    header: Header
    vocabulary: Vocabulary
    samples: Mapping[str, list[int]]


def differing_tokens(baseline: Vocabulary, quant: Vocabulary, count: int) -> list[int]:
    pairs = zip(baseline.texts[:count], quant.texts[:count], strict=False)
    return [token for token, (expected, found) in enumerate(pairs) if expected != found]


def compare_tokenizers(baseline: Side, quant: Side) -> Iterator[Finding]:
    expected, found = tokenizer_metadata(baseline.header), tokenizer_metadata(quant.header)
    evidence = _first_difference(baseline, quant)
    for key in sorted(expected.keys() | found.keys()):
        was, now = expected.get(key), found.get(key)
        if was == now:
            continue
        if key == TOKENS:
            yield Finding(key, f"{_vocabulary_change(baseline, quant)} {evidence}".strip())
        elif key == _TYPES:
            controls = _control_change(baseline, quant)
            if controls or expected.get(TOKENS) == found.get(TOKENS):  # Or it follows from those.
                yield changed(key, was, now, f"{controls} {evidence}")
        elif key in baseline.vocabulary.in_effect:
            was_used, now_used = (side.vocabulary.in_effect[key] for side in (baseline, quant))
            if was_used != now_used or None not in (was, now):
                meaning = (
                    f"That is {quant.vocabulary.show(now_used)} "
                    f"in place of {baseline.vocabulary.show(was_used)}."
                )
                telling = key.endswith("_id") and was_used != now_used
                yield changed(key, was, now, meaning if telling else evidence)
        elif evidence or key in _ESSENTIAL or None not in (was, now):
            yield changed(key, was, now, evidence)


def _vocabulary_change(baseline: Side, quant: Side) -> str:
    expected, found = baseline.header.real_tokens, quant.header.real_tokens
    tokens = differing_tokens(baseline.vocabulary, quant.vocabulary, min(expected, found))
    parts = [f"it has {found:,} tokens, the baseline {expected:,}"] if expected != found else []
    parts += [
        f"token {token} is {quant.vocabulary.show(token)}, not {baseline.vocabulary.show(token)}"
        for token in tokens[:3]
    ]
    if len(tokens) > 3:
        parts.append(f"{counted(len(tokens) - 3, 'more token')} changed")
    return (
        f"{TOKENS}: a different vocabulary: {'; '.join(parts) or 'tokens are spelled otherwise'}."
    )


def _control_change(baseline: Side, quant: Side) -> str:
    was, now = set(baseline.vocabulary.controls), set(quant.vocabulary.controls)
    return " ".join(
        f"{baseline.vocabulary.show(token)} is {'no longer' if token in was else 'now'} "
        "a control token."
        for token in sorted(t for t in was ^ now if t < baseline.header.real_tokens)[:3]
    )


def _first_difference(baseline: Side, quant: Side) -> str:
    for text, expected in baseline.samples.items():
        if (found := quant.samples[text]) != expected:
            pairs = enumerate(zip(expected, found, strict=False))
            start = next((i for i, (a, b) in pairs if a != b), min(len(expected), len(found)))
            old, new = (tokens[start : start + _SHOWN_TOKENS] for tokens in (expected, found))
            rejoin = SequenceMatcher(None, old, new).get_matching_blocks()[0]
            now, was = (
                " ".join(f"{side.vocabulary.show(token)}({token})" for token in tokens) or "nothing"
                for side, tokens in ((quant, new[: rejoin.b]), (baseline, old[: rejoin.a]))
            )
            return f"{quoted(text)} tokenizes differently: {now} in place of {was}."
    return ""
